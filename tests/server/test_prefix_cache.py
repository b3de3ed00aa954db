"""Prefix caching: what a request may reuse, and that reuse changes no answer and leaks nothing."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import synthetic, tiny_families
from support.serving import CHAT, TEXT, bearer, serving

# Wide enough that any difference in rounding would as a rule pick other tokens.
SHAPE = synthetic.Shape(layers=2, width=256, ffn=512)
GREEDY = [
    {"temperature": 0},
    {"temperature": 0, "seed": -1},
    {"temperature": 1e-9},
    {"top_k": 1},
    {"top_p": 0},
    {"min_p": 1},
]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("server") / "wide.gguf", SHAPE, "Q4_0")


def ids(seed, count):
    return random.Random(seed).choices(range(3, 500), k=count)


def ask(server, prompt, key="", **settings):
    """Returns the choice, and the number of prompt tokens that came from the prefix cache."""
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, **settings}
    answer = server.post(TEXT, body, bearer(key)).json()
    return answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def ask_in_steps(server, prompt):
    """Leaves the prompt in the cache, mostly evaluated a few tokens at a time."""
    for end in range(40, len(prompt), 8):
        ask(server, prompt[:end])


def test_a_greedy_answer_depends_on_its_request_alone(wide):
    def answer(prompt, settings):
        return ask(server, prompt, max_tokens=200, **settings)

    prompts = [ids(seed, 90) for seed in range(len(GREEDY))]
    with serving(wide, "-t", 1) as server:
        cold = [answer(prompt, GREEDY[0])[0] for prompt in prompts]
    # Each request forks into a free slot. With fewer, it would evict a prompt yet to be asked.
    roomy = ("-t", 1, "-np", 2 * len(GREEDY))
    with serving(wide, *roomy) as server, ThreadPoolExecutor(len(GREEDY)) as pool:
        for prompt in prompts:
            ask_in_steps(server, prompt)
        warm, cached = zip(*pool.map(answer, prompts, GREEDY), strict=True)
    assert list(warm) == cold
    assert cached == (88,) * len(GREEDY)


def test_log_probabilities_depend_on_their_request_alone(wide):
    def scores():
        return ask(server, ids(1, 90), max_tokens=1, logprobs=5, logit_bias={"5": 100})[0]

    with serving(wide, "-t", 1, "-np", 1) as server:
        cold = scores()
        ask(server, ids(2, 20))
        ask_in_steps(server, ids(1, 90))
        assert scores() == cold


def test_with_a_tiny_batch_a_greedy_request_still_reuses_its_prefix(wide):
    with serving(wide, "-t", 1, "-b", 8) as server:
        settings = {"temperature": 0, "logprobs": 5, "seed": 1}
        cold = ask(server, ids(1, 90), cache_prompt=False, **settings)[0]
        ask_in_steps(server, ids(1, 90))
        assert ask(server, ids(1, 90), **settings) == (cold, 88)


@pytest.mark.parametrize("slots", [1, 4])
def test_keys_share_no_prefix(model, slots):
    secret = ids(1, 200)
    with serving(model, "-c", 512, "-t", 1, "-np", slots, "--api-key", "ann,bo") as server:
        assert [ask(server, secret, "ann")[1] for _ in range(2)] == [0, 199]
        assert [ask(server, secret, "bo")[1] for _ in range(2)] == [0, 199]
        assert ask(server, secret, "ann")[1] == 199


def test_a_right_guess_at_another_keys_prompt_changes_no_figure(model):
    def figures(guess):
        flags = "-c", 512, "-t", 1, "-md", model, "--draft-min", 1, "--api-key", "ann,bo"
        with serving(model, *flags) as server:
            ask(server, ids(1, 200), "ann")
            ask(server, guess, "bo")
            use = server.get("/plan", bearer("bo")).json()["use"]
        return {name: value for name, value in use.items() if "cache" in name}

    assert figures(ids(1, 200)) == figures(ids(2, 200))


def test_keys_share_nothing_of_the_draft_models_cache(model):
    """A token's embedding is read from its file whenever either model evaluates it."""

    def reads(key):
        def count():
            with open(f"/proc/{server.process.pid}/io") as figures:
                return next(int(line.split()[1]) for line in figures if line.startswith("syscr"))

        before = count()
        ask(server, ids(1, 400), key, max_tokens=4)
        return count() - before

    flags = "-c", 512, "-t", 1, "-md", model, "--draft-min", 1, "--api-key", "ann,bo"
    with serving(model, *flags) as server:
        cold, warm, other = reads("ann"), reads("ann"), reads("bo")
    assert warm < 100 and min(cold, other) >= 800


def test_cache_prompt_false_reuses_nothing_and_leaves_nothing(model):
    with serving(model, "-c", 512, "-t", 1) as server:
        settings = False, False, True, False, True
        cached = [ask(server, ids(1, 200), cache_prompt=each)[1] for each in settings]
    assert cached == [0, 0, 0, 0, 199]


CONVERSATIONS, TURNS = 50, 3
# The biases keep an answer to letters, which a later prompt spells with the same tokens.
LETTERS = {str(3 + ord(letter)): 100 for letter in "abcdefgh"}
CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
ANSWER_TOKENS = 4


@pytest.fixture(scope="module", params=["dense", "gemma3", "qwen35"])
def taking_turns(request, wide, tmp_path_factory):
    """A server for a dense model, one with sliding windows, or a hybrid."""
    folder = tmp_path_factory.mktemp("turns")
    (folder / "chat.jinja").write_text(CHAT_TEMPLATE)
    path = wide
    if request.param != "dense":
        path = tiny_families.write(folder / "a.gguf", request.param, "Q8_0", layers=2)
    with serving(path, "-t", 1, "-np", 4, "--chat-template-file", folder / "chat.jinja") as server:
        yield server


@pytest.mark.parametrize("route", [CHAT, TEXT], ids=["chat", "completions"])
@pytest.mark.parametrize("temperature", [0, 1], ids=["greedy", "sampled"])
def test_fifty_conversations_each_evaluate_only_their_new_tokens(taking_turns, route, temperature):
    """An answer's last token was never evaluated. A greedy request also evaluates again what was
    decoded: the whole answer, and the token before it."""
    rng = random.Random(f"{route} {temperature}")
    settings = {"max_tokens": ANSWER_TOKENS, "temperature": temperature, "logit_bias": LETTERS}
    histories, seen = [[] for _ in range(CONVERSATIONS)], [0] * CONVERSATIONS
    for _ in range(TURNS):
        for index, history in enumerate(histories):
            history.append({"role": "user", "content": rng.randbytes(rng.randrange(8, 30)).hex()})
            text = "".join(message["content"] for message in history)
            prompt = {"messages": history} if route == CHAT else {"prompt": text}
            answer = taking_turns.post(route, prompt | settings).json()
            choice, usage = answer["choices"][0], answer["usage"]
            history.append(choice.get("message") or {"content": choice["text"]})
            assert usage["prompt_tokens_details"]["cached_tokens"] >= seen[index]
            seen[index] = usage["prompt_tokens"] + (ANSWER_TOKENS - 1 if temperature else -1)
