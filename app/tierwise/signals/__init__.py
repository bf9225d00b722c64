"""Signals score one draft from 0 to 1."""
