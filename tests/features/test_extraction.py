from tierwise.core.commands import Call
from tierwise.core.request import Request
from tierwise.features.extraction import PROMPT_FEATURE_NAMES, extract_prompt_features
from tierwise.signals.router import Router

BOILERPLATE = "Calculate the total, and say who asked and when. " * 31


def test_prompt_features_exclude_agent_boilerplate():
    def extract_features(*texts):
        parts = [{"type": "text", "text": text} for text in texts]
        return Request.from_messages([{"role": "user", "content": parts}])

    wrapped = extract_features(f"<system-reminder>{BOILERPLATE}</system-reminder>", "Say OK")
    found, alone = (
        extract_prompt_features(wrapped),
        extract_prompt_features(extract_features("Say OK")),
    )
    differing = {
        name
        for name, a, b in zip(PROMPT_FEATURE_NAMES, found.values, alone.values, strict=True)
        if a != b
    }
    assert (differing, found.words) == ({"context_size"}, alone.words)
    assert Router().prepare_call(Call("small", wrapped), None).request is wrapped
