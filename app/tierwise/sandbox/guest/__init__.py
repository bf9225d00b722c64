"""The programs that run inside a sandbox. They import nothing from the rest of tierwise.

The draft and the tests never share an interpreter, so nothing that the draft prints, patches or
inspects can reach the tests' values or their result.
"""
