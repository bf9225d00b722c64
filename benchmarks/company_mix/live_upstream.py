"""An upstream that serves the company mix's recorded responses, and sums its own bill."""

from collections.abc import Iterable

from benchmarks.company_mix.estimate import MixModels, build_response, format_prompt
from benchmarks.company_mix.traffic import PRICES, REFERENCE_TIER, MixRequest
from tests.support.scripted import ReceivedRequest, ScriptedResponse, ScriptedStream

STREAM_DURATION_S = 1.0
UNRECORDED_QUESTION = "Is this message about billing?"


class BilledModels:
    """The script of every tier. Outside the recordings, each cheap tier is wrong."""

    def __init__(self, items: Iterable[MixRequest]) -> None:
        self.bill_usd = 0.0
        self._recorded_models = MixModels(list(items))

    def __call__(self, received: ReceivedRequest) -> ScriptedResponse | ScriptedStream:
        response = self._select_response(received)
        input_price, output_price = PRICES[received.model]
        self.bill_usd += response.usage["prompt_tokens"] * input_price / 1e6
        self.bill_usd += response.usage["completion_tokens"] * output_price / 1e6
        if not received.body.get("stream"):
            return response
        role_chunk, first_chunk, *other_chunks = response.generate_chunks(received)
        return ScriptedStream(role_chunk, first_chunk, STREAM_DURATION_S, *other_chunks, "[DONE]")

    def _select_response(self, received: ReceivedRequest) -> ScriptedResponse:
        messages = received.body["messages"]
        if UNRECORDED_QUESTION not in format_prompt(messages):
            return self._recorded_models(received)
        if '"answer_1"' in received.question:
            text = '{"reason": "They conflict.", "verdict": "disagree", "better": null}'
        else:
            text = "yes" if received.model == REFERENCE_TIER else "no"
        return build_response(messages, text)
