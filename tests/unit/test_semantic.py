"""The offline router and `reach router eval`, on the default model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import hf_hub_download

from reach_mq.protocol.errors import ConfigError
from reach_mq.semantic import Router, encoders
from reach_mq.semantic.catalogue import MAX_TEXTS, read_catalogue
from reach_mq.semantic.evaluation import Suite
from reach_mq.semantic.router import MAX_CHARACTERS
from reach_mq.semantic.splitting import MAX_CUTS

pytestmark = pytest.mark.slow

TRACK = {
    "name": "parcel.track",
    "description": "Find out where a parcel is.",
    "examples": [
        "Where is my package?",
        "Has my order shipped yet?",
        "When will the delivery arrive?",
        "My parcel still hasn't come",
        "Track my shipment",
        "我的快递到哪了",
        "包裹什么时候能到",
        "帮我查一下物流",
        "快递怎么还没到",
        "查一下我的包裹",
    ],
}
REFUND = {
    "name": "order.return",
    "description": "Return an item for a refund.",
    "examples": [
        "I want to return these shoes",
        "How do I send this back?",
        "The shirt doesn't fit, I'd like a refund",
        "Can I get my money back?",
        "Please start a return for my coat",
        "我要退货",
        "这件衣服不合适，想退掉",
        "怎么申请退款",
        "我想把鞋子退了",
        "帮我办理退货退款",
    ],
}
PASSWORD = {
    "name": "account.password",
    "description": "Reset a password.",
    "examples": ["I forgot my password", "I can't log in", "Reset my password", "忘记密码了", "密码怎么修改"],
}
SHOP = [TRACK, REFUND, PASSWORD]


class Counting:
    def __init__(self, encoder):
        self.encoder, self.seen = encoder, []

    def encode(self, text):
        self.seen.append(text)
        return self.encoder.encode(text)


@pytest.fixture(scope="module")
def encoder():
    return encoders.load_encoder()


@pytest.fixture(scope="module")
def router(encoder):
    return Router(SHOP, encoder)


def names(routes):
    return [route.capability for route in routes]


def parts(routes):
    return [(route.capability, route.text) for route in routes]


@pytest.mark.parametrize(
    ("text", "capability"),
    [
        ("any news on the box you sent me? it has not arrived", "parcel.track"),
        ("these trousers are too small, I want them refunded", "order.return"),
        ("I am locked out and can't sign in", "account.password"),
        ("ＷＨＥＲＥ ＩＳ ＭＹ ＰＡＲＣＥＬ", "parcel.track"),
        ("where is my parcel \ud83d", "parcel.track"),
        ("refund😡😡", "order.return"),
        ("please refund the coat that 张伟 bought", "order.return"),
        ("我的包裹现在到哪里了", "parcel.track"),
        ("这条裤子我想退货", "order.return"),
    ],
)
def test_routes_the_whole_text_to_the_capability_that_fits(router, text, capability):
    [route] = router.route(text)
    assert (route.capability, route.text) == (capability, text)
    assert 0 < route.score <= 1


@pytest.mark.parametrize("text", ["Who painted the Mona Lisa?", "明天会下雨吗", "?!", "🙂"])
def test_refuses_what_nothing_fits_unless_told_not_to(router, text):
    assert router.route(text) == router.route(text, split=True) == []
    assert len(router.route(text, refuse=False)) == 1


def test_a_threshold_replaces_the_calibrated_one(encoder):
    assert Router(SHOP, encoder, threshold=0).route("Who painted the Mona Lisa?")
    assert not Router(SHOP, encoder, threshold=0.99).route("where is the parcel I ordered")
    with pytest.raises(ConfigError, match="from 0 to 1"):
        Router(SHOP, encoder, threshold=50)


@pytest.mark.parametrize(
    ("first", "gap", "second"),
    [
        *(
            ("I want to return this jacket", gap, "where is my parcel?")
            for gap in (" and ", ", and also ", ". By the way, ", ", ", "\r\n", " ")
        ),
        *(("我想把这件外套退货", gap, "我的快递到哪里了？") for gap in ("，另外", "。", "顺便", ",", " ")),
        ("我想把这件外套退货", "", "并查一下我的快递到哪了"),
    ],
)
def test_splits_only_when_asked(router, first, gap, second):
    text = first + gap + second
    assert parts(router.route(text, split=True)) == [("order.return", first), ("parcel.track", second)]
    assert [route.text for route in router.route(text)] == [text]


@pytest.mark.parametrize(
    "text",
    [
        "Hello, I bought a hat and a scarf for 1,299.50, and I want to return them. Thanks!",
        "I want to return the shoes. I also want to return the coat.",
        "你好，这件衣服太小了，我想退货，谢谢。",
    ],
)
def test_clauses_for_one_capability_stay_whole(router, text):
    assert parts(router.route(text, split=True)) == [("order.return", text)]


def test_parts_for_one_capability_merge_across_another(router):
    routes = router.route("I want to return the shoes. I forgot my password. Please return my coat", True)
    assert parts(routes) == [
        ("order.return", "I want to return the shoes\nPlease return my coat"),
        ("account.password", "I forgot my password"),
    ]


@pytest.mark.parametrize("text", ["", " \n\u3000"])
def test_empty_text_has_no_route(router, text):
    assert router.route(text, split=True, refuse=False) == []


def test_a_long_text_is_passed_on_whole_for_bounded_work(encoder):
    counting = Counting(encoder)
    router = Router(SHOP, counting)
    counting.seen.clear()
    text = "Where is my parcel? " * 4000
    assert parts(router.route(text, split=True)) == [("parcel.track", text)]
    assert len(counting.seen) <= (MAX_CUTS + 2) ** 2 / 2
    assert max(map(len, counting.seen)) < 1000


def test_a_text_past_the_limit_is_refused(router):
    with pytest.raises(ConfigError, match="limit is 100,000") as caught:
        router.route("x" * (MAX_CHARACTERS + 1))
    assert caught.value.code == "too_large"


@pytest.mark.parametrize(
    "only", [TRACK, {"name": "parcel.track", "description": "Where a parcel is"}, {"name": "parcel.track"}]
)
def test_a_catalogue_of_one_still_refuses(encoder, only):
    router = Router([only], encoder)
    assert names(router.route("track my parcel please", split=True)) == ["parcel.track"]
    assert router.route("Who painted the Mona Lisa?") == []


def test_an_empty_catalogue_has_no_route(encoder):
    assert Router([], encoder).route("where is my parcel", refuse=False) == []


@pytest.mark.parametrize(
    ("capabilities", "message"),
    [
        ([{"description": "x"}], r"\[0\].name: Field required"),
        ([{"name": "a", "examples": "one text"}], r"\[0\].examples: Input should be a valid list"),
        ([TRACK, TRACK], "`parcel.track` is listed 2 times"),
    ],
)
def test_a_bad_catalogue_is_named(capabilities, message):
    with pytest.raises(ConfigError, match=message):
        Router(capabilities)


def test_past_the_limit_only_the_largest_capabilities_lose_examples():
    catalogue = read_catalogue([{"name": "big", "examples": [str(n) for n in range(9000)]}, TRACK])
    assert {name: len(texts) for name, texts in catalogue.items()} == {
        "big": MAX_TEXTS - 11,
        "parcel.track": 11,
    }


def test_a_changed_catalogue_embeds_only_what_is_new(encoder):
    counting = Counting(encoder)
    before = Router([TRACK, REFUND], counting)
    counting.seen.clear()
    after = before.with_capabilities([TRACK, PASSWORD])
    assert counting.seen == [PASSWORD["description"], *PASSWORD["examples"]]
    text = "I lost my password"
    assert after.route(text) == Router([TRACK, PASSWORD], encoder).route(text) != []
    assert names(before.route("I want a refund")) == ["order.return"]


def test_threads_can_share_a_router(router):
    texts = TRACK["examples"] + REFUND["examples"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(router.route, texts)) == [router.route(text) for text in texts]


def test_a_model_loads_from_a_folder(router, tmp_path):
    for name, source in [("model.onnx", "onnx/model_quantized.onnx"), ("tokenizer.json", "tokenizer.json")]:
        (tmp_path / name).symlink_to(hf_hub_download(encoders.DEFAULT_MODEL, source, local_files_only=True))
    assert Router(SHOP, tmp_path).route("where is my box") == router.route("where is my box") != []


def test_a_folder_without_a_usable_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ConfigError, match=r"no ONNX file.*pip install sentence-transformers"):
        Router(SHOP, tmp_path)
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(ConfigError, match=r"Cannot use.*tokenizer.json"):
        Router(SHOP, tmp_path)


CASES = [
    {"text": "where is my parcel", "expect": ["parcel.track"]},
    {"text": "我要申请退货", "expect": "order.return"},
    {"text": "I lost my password", "expect": ["order.return"]},  # mislabelled, to be confused
    {"text": "Who painted the Mona Lisa?", "expect": []},
    {"text": "Return this coat and track my parcel", "expect": ["order.return", "parcel.track"]},
]


@pytest.fixture
def cases(tmp_path, encoder):
    path = tmp_path / "cases.json"
    capabilities = [TRACK, REFUND, {**PASSWORD, "examples": PASSWORD["examples"][:2]}]
    path.write_text(
        json.dumps({"capabilities": capabilities, "cases": CASES}, ensure_ascii=False), "utf-8-sig"
    )
    return path


def test_eval_reports_shares_confusions_and_thin_capabilities(offline_reach, cases):
    done = offline_reach.run("router", "eval", str(cases), "--json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert report["accuracy"] == report["routed_right"] == {"right": 2, "of": 3, "percent": 66.7}
    assert report["out_of_scope_refused"]["right"] == report["several_exact_set"]["right"] == 1
    assert (report["left_whole"]["right"], report["exact_set"]["percent"]) == (3, 75)
    assert report["confused"] == [
        {"expected": "order.return", "got": "account.password", "count": 1, "example": "I lost my password"}
    ]
    assert report["too_few_examples"] == {"account.password": 2}


def test_eval_prints_tables_and_needs_no_hub_once_the_model_is_cached(offline_reach, cases):
    done = offline_reach.run("router", "eval", str(cases), env={"HF_HUB_OFFLINE": "1"})
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "Nearest capability is right 66.7% 2 of 3" in lines
    assert "order.return account.password 1 I lost my password" in lines
    assert "account.password 2" in lines


def test_eval_takes_options_before_its_name_too(offline_reach, cases):
    done = offline_reach.run("router", "--threshold", "0", "eval", str(cases), "--json")
    assert json.loads(done.stdout)["out_of_scope_refused"]["right"] == 0


def test_a_model_that_cannot_be_downloaded_is_a_clear_error(offline_reach, cases, tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = offline_reach.run("router", "eval", str(cases), env=env)
    assert done.returncode == 2
    assert encoders.DEFAULT_MODEL in done.stderr
    assert "give a folder" in done.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ({"capabilities": SHOP}, "cases: Field required"),
        ({"capabilities": SHOP, "cases": [{"text": "x"}]}, r"cases\[0\].expect: Field required"),
        ({"capabilities": SHOP, "cases": [{"text": "x", "expect": "parcel.trak"}]}, "mean `parcel.track`"),
    ],
    ids=["cut off", "nested", "no cases", "no label", "misspelt label"],
)
def test_a_bad_file_of_cases_is_named(tmp_path, content, message):
    path = tmp_path / "cases.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ConfigError, match=message):
        Suite.read(path)


@pytest.mark.parametrize(
    ("code", "arguments", "status"),
    [
        ("from reach_mq.semantic import Router", [], 1),
        ("from reach_mq.cli.main import main; main()", ["router", "eval", "cases.json"], 2),
        ("from reach_mq.cli.main import main; main()", ["router"], 2),
    ],
)
def test_without_the_extra_the_error_names_it(code, arguments, status):
    script = f"import sys; sys.modules['onnxruntime'] = None; {code}"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == status
    assert "pip install 'reach-mq[semantic]'" in done.stderr
