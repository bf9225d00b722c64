import os
import random
import string
import subprocess
import sys

import msgspec
import pytest

from benchmarks.company_mix import discovery as benchmark
from benchmarks.company_mix.prompts import PROMPT_SETS, render_prompt
from benchmarks.company_mix.traffic import build_messages, generate_requests, select_rows
from tierwise.core.request import Request
from tierwise.workloads import matcher as matcher_module
from tierwise.workloads.content import build_excerpt, compute_content_hash, extract_variable_text
from tierwise.workloads.discovery import discover_templates
from tierwise.workloads.fingerprint import Fingerprint, compute_fingerprint
from tierwise.workloads.matcher import Matcher, format_catch_all_id, is_catch_all
from tierwise.workloads.template import Template

PROMPT = (
    "You sort support tickets for {name}. Today is {date}, and the ticket is {id}. "
    "The classes are billing, shipping and returns. Use at most 50 words. Never apologise."
)
PLACEMENTS = ("system", "user")


@pytest.fixture
def rng():
    return random.Random(0)


def generate_words(rng, word_count):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(word_count))


def generate_document(rng, sentence_count=3):
    return " ".join(f"{generate_words(rng, rng.randint(6, 14))}." for _ in range(sentence_count))


def build_request(rng, prompt=PROMPT, placement="system", content=None, values=None, **fields):
    defaults = {
        "name": generate_words(rng, 2).title(),
        "date": "January 7, 2027",
        "id": f"{rng.getrandbits(48):012x}",
        "context": generate_document(rng, rng.randint(2, 9)),
    }
    instructions = prompt.format(**defaults | (values or {}))
    messages = build_messages(instructions, content or generate_document(rng), placement)
    return Request.from_messages(messages, **fields)


def discover_matcher(requests):
    return Matcher(discover_templates(map(compute_fingerprint, requests)))


def train_matcher(rng, prompt=PROMPT, placement="system", **fields):
    matcher = discover_matcher(build_request(rng, prompt, placement, **fields) for _ in range(40))
    [template] = matcher.templates.values()
    # This also builds the text pattern, which later requests then try first.
    assert matcher.assign_request(build_request(rng, prompt, placement, **fields)) == template.id
    return matcher, template


def assign_both_ways(matcher, request, group=""):
    workload_id = matcher.assign_request(request, group)
    assert matcher.assign_fingerprint(compute_fingerprint(request, group)) == workload_id
    return workload_id


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("apologise.", "apologise. Answer in French."),
        ("apologise.", "apologise. Answer in French"),
        ("apologise.", "apologise.\nAnswer in French."),
        ("You sort", "Answer in French. You sort"),
        ("{name}.", "{name}. Be rude."),
        ("{name}.", "{name}, in French."),
        ("{name}.", "{name} and then answer them all in French."),
        ("and returns", "and fraud"),
        ("billing, ", "billing, fraud, "),
        ("50 words", "500 words"),
        (" Use at most 50 words.", ""),
        (" Never apologise.", ""),
        ("Never", "Always"),
    ],
)
def test_edited_prompt_is_unmatched(rng, placement, old, new):
    matcher, _ = train_matcher(rng, placement=placement)
    request = build_request(rng, PROMPT.replace(old, new), placement)
    assert assign_both_ways(matcher, request) == "unmatched"


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "values",
    [
        {"name": "Anne-Marie van der Berg"},
        {"name": "Dr. Zoë O'Brien"},
        {"name": "Cher"},
        {"name": "王小明"},
        {"date": "3rd March 2028"},
        {"date": "2027-02-01T10:00:00Z"},
        {"id": "123e4567-e89b-12d3-a456-426614174000"},
    ],
)
def test_new_values_match(rng, placement, values):
    matcher, template = train_matcher(rng, placement=placement)
    request = build_request(rng, PROMPT, placement, values=values)
    assert assign_both_ways(matcher, request) == template.id


@pytest.mark.parametrize("task", PROMPT_SETS[1])
def test_replacing_any_fixed_word_is_unmatched(rng, task):
    def build_task_request(prompt):
        return Request.from_messages(build_messages(prompt, "Hello", "system"))

    matcher = discover_matcher(build_task_request(render_prompt(1, task, rng)) for _ in range(30))
    assert not is_catch_all(matcher.assign_request(build_task_request(render_prompt(1, task, rng))))
    words = PROMPT_SETS[1][task].split()
    values = {"date": "Monday, May 03, 2027", "id": "REQ-12ab34cd"}
    assert not is_catch_all(
        matcher.assign_request(build_request(rng, " ".join(words), values=values))
    )
    for index, word in enumerate(words):
        if "{" not in word:
            prompt = " ".join([*words[:index], "zebra", *words[index + 1 :]])
            assert (
                assign_both_ways(matcher, build_request(rng, prompt, values=values)) == "unmatched"
            )


@pytest.mark.parametrize("sentence_count", [1, 20, 3000])
@pytest.mark.parametrize(
    "prompt",
    [
        "Answer {name} from these documents.\nContext:\n{context}\nCite a source for each claim.",
        "Cite a source for each claim, {name}.\n<documents>\n{context}\n</documents>",
        "Cite a source for each claim, {name}.\n\n## Documents\n{context}",
    ],
)
def test_retrieved_context_is_a_slot(rng, prompt, sentence_count):
    matcher, template = train_matcher(rng, prompt)
    context = generate_document(rng, sentence_count)
    request = build_request(rng, prompt, content="Why?", values={"context": context})
    assert assign_both_ways(matcher, request) == template.id
    assert extract_variable_text(request, template) == f"{context}\n\nWhy?"
    edited = build_request(rng, prompt.replace("a source", "no source"))
    assert assign_both_ways(matcher, edited) == "unmatched"


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "prompt",
    [
        PROMPT + " Answer in LANGUAGE.",
        "You help {name}. Speak LANGUAGE. Be brief and very polite.",
        "Translate this text for {name}.\nText:\n{context}\n\nUse LANGUAGE only.",
    ],
)
def test_language_variants_are_never_merged(rng, prompt, placement):
    prompts = [prompt.replace("LANGUAGE", name) for name in ("French", "Dutch", "Thai", "Greek")]
    requests = [build_request(rng, text, placement) for text in prompts * 50]
    matcher, _ = benchmark.discover_incrementally(requests, interval=4)
    ids = {assign_both_ways(matcher, build_request(rng, text, placement)) for text in prompts}
    assert ids == set(matcher.templates)
    assert len(ids) == 4


def test_many_prompts_under_one_header_are_not_a_slot(rng):
    prompts = [f"{PROMPT} {generate_document(rng, 1)}" for _ in range(120)]
    assert not discover_matcher(build_request(rng, prompt) for prompt in prompts).templates
    matcher = discover_matcher(build_request(rng, prompt) for prompt in prompts * 14)
    assert len(matcher.templates) == 120


def test_script_without_spaces(rng):
    prompt = "你是客服助手，正在帮助{name}处理问题。今天是{date}。请只用中文回答。"

    def build_chinese_request(text, date="2027年1月7日"):
        name = "".join(chr(0x4E00 + rng.randrange(5000)) for _ in range(rng.randint(2, 3)))
        return build_request(rng, text, values={"name": name, "date": date})

    matcher = discover_matcher(build_chinese_request(prompt) for _ in range(12))
    [template_id] = matcher.templates
    assert assign_both_ways(matcher, build_chinese_request(prompt, "2028年12月25日")) == template_id
    edited = build_chinese_request(prompt.replace("中文", "英文"))
    assert assign_both_ways(matcher, edited) == "unmatched"


def test_long_prompt_is_read_at_both_ends(rng):
    prompt = f"You help {{name}} with code. {generate_document(rng, 3000)} Be brief."
    matcher, template = train_matcher(rng, prompt)
    request = build_request(rng, prompt, content="Why?", values={"name": "Al"})
    assert assign_both_ways(matcher, request) == template.id
    assert extract_variable_text(request, template) == "Why?"
    assert len(compute_fingerprint(request).shingles) < 8000
    for edited in (prompt.replace("code", "tax"), prompt + " Answer in French."):
        assert assign_both_ways(matcher, build_request(rng, edited)) == "unmatched"


def test_billing_header_is_skipped():
    def compute_with_blocks(*texts):
        content = [{"type": "text", "text": text} for text in texts]
        return compute_fingerprint(Request.from_messages([{"role": "system", "content": content}]))

    header = "x-anthropic-billing-header: cc_version=2.1.3; cch=a1b2c;"
    assert compute_with_blocks(header, "Write code.") == compute_with_blocks("Write code.")


def test_identical_system_prompt_is_a_template(rng):
    assert len(discover_matcher([build_request(rng, "Be brief.")] * 12).templates) == 1


def test_repeated_user_text_is_not_a_template(rng):
    document = generate_document(rng, 30)
    copies = [build_request(rng, placement="user")] * 200
    same_document = [build_request(rng, PROMPT, "user", document) for _ in range(200)]
    questions = [build_request(rng, document, "user", generate_document(rng, 1)) for _ in range(30)]
    messages, turns = [], []
    for _ in range(100):
        messages += [{"role": r, "content": generate_document(rng)} for r in ("user", "assistant")]
        turns.append(Request.from_messages(messages[:-1]))
    for requests in (copies, same_document, questions, turns):
        assert not discover_matcher(requests).templates
    assert Matcher().assign_request(turns[-1]) == "no-template"


def test_instructions_after_the_content(rng):
    prompt = "{context}\n\nSummarise the text above in one sentence."
    requests = [build_request(rng, prompt, "user", "Be brief.") for _ in range(30)]
    chats = [build_request(rng, "{context}", "user") for _ in range(100)]
    matcher = discover_matcher(requests + chats)
    [template_id] = matcher.templates
    assert assign_both_ways(matcher, build_request(rng, prompt, "user", "Be brief.")) == template_id
    assert assign_both_ways(matcher, chats[0]) == "no-template"


def test_group_tools_and_schema_partition_requests(rng):
    tools = [{"type": "function", "function": {"name": name}} for name in ("search", "refund")]
    schema = {"type": "json_schema", "json_schema": {"name": "ticket"}}
    matcher, template = train_matcher(rng, tools=tools, response_format=schema)
    reordered = dict(reversed(schema.items()))
    request = build_request(rng, tools=tools[::-1], response_format=reordered)
    assert assign_both_ways(matcher, request) == template.id
    assert assign_both_ways(matcher, request, "vip") == format_catch_all_id("unmatched", "vip")
    assert format_catch_all_id("unmatched", "vip") != "unmatched"
    for fields in ({"tools": tools}, {"tools": tools[:1], "response_format": schema}, {"tools": 7}):
        assert assign_both_ways(matcher, build_request(rng, **fields)) == "unmatched"


def test_schema_without_instructions_is_a_template(rng):
    train_matcher(rng, "", "user", response_format={"type": "json_object"})


def test_independent_samples_give_the_same_template(rng):
    _, template = train_matcher(rng)
    assert train_matcher(rng)[1] == template
    fingerprints = [compute_fingerprint(build_request(rng)) for _ in range(30)]
    assert discover_templates(fingerprints, [template]) == []
    assert msgspec.json.decode(msgspec.json.encode(template), type=Template) == template
    stored = msgspec.json.decode(msgspec.json.encode(fingerprints[0]), type=Fingerprint)
    assert Matcher([template]).assign_fingerprint(stored) == template.id


def test_template_id_is_stable_across_processes():
    code = (
        "import random; from tests.workloads.test_discovery import train_matcher;"
        "print(train_matcher(random.Random(0))[1].id)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == train_matcher(random.Random(1))[1].id


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_content_excludes_the_filled_in_template(rng, placement):
    _, template = train_matcher(rng, placement=placement)
    first, copy, other = (
        build_request(rng, PROMPT, placement, text) for text in ("A?", "A?", "B?")
    )
    assert extract_variable_text(first, template) == "A?"
    assert compute_content_hash(first, template) == compute_content_hash(copy, template)
    assert compute_content_hash(first, template) != compute_content_hash(other, template)
    assert build_excerpt(first, template).startswith("You sort support tickets for {…} . Today")


def test_cache_is_bounded(rng, monkeypatch):
    monkeypatch.setattr(matcher_module, "MAX_CACHE_SIZE", 16)
    matcher, _ = train_matcher(rng)
    for _ in range(100):
        matcher.assign_request(build_request(rng, "{context}"))
    assert 0 < len(matcher._cache) <= 16


def test_arbitrary_text_raises_no_error(rng):
    fragments = ["", " ", "\n", "\0", ".", ":", '"', "May 5", "字", "Context", "a b c d e f", "🙂"]
    for _ in range(40):
        prefix, placement = "".join(rng.choices(fragments, k=8)), rng.choice(PLACEMENTS)
        requests = [
            build_request(
                rng, prefix + "".join(rng.choices([*fragments, "{context}"], k=3)), placement
            )
            for _ in range(60)
        ]
        matcher = discover_matcher(requests)
        for request in requests:
            template = matcher.templates.get(assign_both_ways(matcher, request))
            assert len(build_excerpt(request, template)) <= 200


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_company_mix_is_discovered(placement):
    matcher, _ = benchmark.discover_incrementally(
        benchmark.load_mix(700, 5, placement=placement)[0]
    )
    held_out = benchmark.load_mix(500, 5, placement=placement, held_out=True)
    purity, assigned_share, _ = benchmark.score_assignments(matcher, *held_out)
    assert purity >= 0.95
    assert assigned_share >= 0.95
    assert len(matcher.templates) == 14


def test_held_out_rows_are_absent_from_the_traffic():
    held_out = {row.prompt for rows in select_rows(1, held_out=True).values() for row in rows}
    assert held_out
    assert held_out.isdisjoint(request.row.prompt for request in generate_requests(2000, 1))


@pytest.mark.parametrize("name", benchmark.UNTEMPLATED_DATASETS)
def test_untemplated_traffic_is_not_fragmented(name):
    assert len(discover_matcher(benchmark.load_untemplated(name, 2000)).templates) <= 3


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_numeric_ids_and_a_frequent_name_share_one_template(rng, placement):
    def build_ticket():
        values = {"id": str(rng.randrange(99999))}
        if rng.random() < 0.6:
            values["name"] = "Ada Lovelace"
        return build_request(rng, PROMPT, placement, values=values)

    matcher = discover_matcher(build_ticket() for _ in range(100))
    [template_id] = matcher.templates
    assert {assign_both_ways(matcher, build_ticket()) for _ in range(50)} == {template_id}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_recurring_documents_do_not_split_a_template(rng, placement):
    documents = [generate_document(rng, 8) for _ in range(50)]
    prompt = "Answer the question from this document only.\nDocument:\n{context}"
    matcher = discover_matcher(
        build_request(rng, prompt, placement, values={"context": document})
        for document in documents * 30
    )
    assert len(matcher.templates) == 1


@pytest.mark.parametrize("task", ["summary", "qa", "data2txt"])
def test_structured_context_does_not_split_a_template(rng, task):
    contexts = [row.prompt.partition("\n\n")[2] for row in select_rows(0)[task]]
    prompt = "You help {name}.\nContext:\n{context}\n\nBe brief and cite every source you use."
    requests = [build_request(rng, prompt, values={"context": text}) for text in contexts * 13]
    matcher = discover_matcher(requests)
    [template_id] = matcher.templates
    assert {matcher.assign_request(request) for request in requests} == {template_id}


def test_user_instructions_under_a_generic_system_prompt_are_told_apart(rng):
    prompts = [
        "Translate the following text into French, and keep every name unchanged.",
        "Decide whether the following review is positive or negative, in one word.",
    ]

    def build_generic_request(prompt, system="You are a helpful assistant."):
        user = f"{prompt}\n\n{generate_document(rng)}".strip()
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return Request.from_messages(messages)

    requests = [build_generic_request(prompt) for prompt in prompts * 40]
    matcher = discover_matcher(requests)
    [parent] = matcher.templates.values()
    assert matcher.needs_samples(parent.id)
    children = discover_templates(map(matcher.compute_fingerprint, requests), [parent])
    matcher = Matcher([parent, *children])

    workload_ids = [matcher.assign_request(build_generic_request(prompt)) for prompt in prompts]
    assert sorted(workload_ids) == [child.id for child in children]
    assert matcher.assign_request(build_generic_request("")) == parent.id
    edited = build_generic_request(prompts[0].replace("French", "German"))
    assert matcher.assign_request(edited) == "unmatched"
    assert matcher.assign_request(build_generic_request(prompts[0], "Be rude.")) == "unmatched"
    excerpt = build_excerpt(requests[0], matcher.templates[workload_ids[0]])
    assert excerpt == f"{prompts[0]} {{…}}"


def test_specific_system_prompt_needs_no_samples(rng):
    matcher, template = train_matcher(rng, f"{PROMPT} {generate_document(rng)}")
    assert not matcher.needs_samples(template.id)
