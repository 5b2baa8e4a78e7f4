"""The tokenizer against the tokenizers package."""

import itertools
import json
import pickle
import random
from pathlib import Path

import pellucid as pel
import pytest
import tokenizers
from checkpoints import GPT2, SMOLLM2, byte_tokenizer
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

TEXTS = [
    "",
    " ",
    "The meaning of life is",
    "I'm sure they'LL say it's 'tis, we'VE 1234567 or 3.14159 and ½ Ⅷ ٣٤",
    "naïve café, Ångström, façade, Straße, cafe\u0301, \u212b, ﬁ, İı",
    "日本語のテキスト、中文文本。한국어 \u1112\u1161\u11ab ไทย हिन्दी עברית العربية",
    "😀 👩‍👩‍👧‍👦 🇯🇵👍🏽 ❤️x",
    "a  b   c    \n\n  d\t\te \r\n\r\n   ",
    "\u00a0\u00a0x \u2003\u2003y\u3000\u3000z \u180e\u180e w \u0085\u0085v \u200b\u200b u \x1c\x1c t\u2028\u2028s",
    "\x00\x01\x04\x7f\ufeff\ufffd\U0010ffff",
    "def f(x: int) -> int:\n    if x <= 0:\n\t\treturn {'a': [1, 2]}  # ok\n\n\nstd::vector<int> v{1,2};//\\n",
    "<|endoftext|>a <|endoftext|> b<|im_start|>user\n<|im_end|><|endoftext",
    "x <pad>  y<mask> <mask>z  <word> a<word> <word>b é<word> <a><a><b> café",
    "a" * 5000 + " " * 5000 + "1" * 500 + "=" * 500,
]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def mixtures() -> list[str]:
    generator = random.Random(0)
    source = "".join(TEXTS[:-1])
    starts = [[generator.randrange(len(source)) for _ in range(8)] for _ in range(300)]
    return ["".join(source[at : at + generator.randint(1, 9)] for at in row) for row in starts]


def assert_agrees(ours: pel.Tokenizer, theirs: tokenizers.Tokenizer) -> None:
    assert ours.size == theirs.get_vocab_size()
    for text in TEXTS + mixtures():
        assert ours.encode(text) == theirs.encode(text).ids, text
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False).ids, text


def saved(tokenizer: tokenizers.Tokenizer, folder: Path) -> pel.Tokenizer:
    tokenizer.save(str(folder / "tokenizer.json"))
    return pel.Tokenizer.load(folder)


def trained(*steps: pre_tokenizers.PreTokenizer) -> tokenizers.Tokenizer:
    """Its merges cross every kind of word boundary, so that a wrong split gives wrong ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = whole
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=whole.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(mixtures(), trainer)
    has_byte_level = isinstance(steps[-1], pre_tokenizers.ByteLevel)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps] if has_byte_level else [*steps, whole])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_a_real_tokenizer_gives_the_same_ids_and_text(name: str) -> None:
    ours = pel.Tokenizer.load(name)
    theirs = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert_agrees(ours, theirs)
    assert ours.id_of("<|endoftext|>") == theirs.token_to_id("<|endoftext|>")
    assert ours.id_of("no such token") is None

    # Low ids are single bytes, so that these are mostly not UTF-8.
    generator = random.Random(1)
    for _ in range(500):
        ids = [generator.randrange(generator.choice([280, ours.size + 50])) for _ in range(12)] + [0, 50256]
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


def assert_wordpiece_agrees(ours: pel.Tokenizer, theirs: tokenizers.Tokenizer) -> None:
    theirs.no_padding()
    theirs.no_truncation()
    assert_agrees(ours, theirs)
    for text in ["[CLS] don't [MASK]! x[SEP]", "a" * 100, "a" * 101, *TEXTS]:
        ids = theirs.encode(text).ids
        assert ours.encode(text) == ids
        for some, skip in itertools.product([ids, ids[2:] + [ours.size]], [False, True]):
            assert ours.decode(some, skip_special_tokens=skip) == theirs.decode(some, skip_special_tokens=skip)


@pytest.mark.parametrize("name", ["Xenova/all-MiniLM-L6-v2", "google-bert/bert-base-cased"])
def test_a_real_wordpiece_tokenizer_gives_the_same_ids_and_text(name: str) -> None:
    theirs = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert_wordpiece_agrees(pel.Tokenizer.load(name), theirs)


@pytest.mark.parametrize("on", [False, True])
def test_the_options_of_wordpiece(tmp_path: Path, on: bool) -> None:
    theirs = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="?", continuing_subword_prefix="@"))
    theirs.normalizer = normalizers.BertNormalizer(on, on, strip_accents=on, lowercase=not on)
    theirs.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    options = {"special_tokens": ["?", "[CLS]", "[SEP]"], "continuing_subword_prefix": "@", "show_progress": False}
    theirs.train_from_iterator(mixtures(), tokenizers.trainers.WordPieceTrainer(vocab_size=900, **options))
    theirs.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    if on:
        theirs.decoder = tokenizers.decoders.WordPiece("@", cleanup=False)
    assert_wordpiece_agrees(saved(theirs, tmp_path), theirs)


def test_llama3_style_splits_whole_words_and_a_template(tmp_path: Path) -> None:
    theirs = trained(pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"))
    description = json.loads(theirs.to_str())
    description["model"]["ignore_merges"] = True
    description["model"]["vocab"]["Ġmeaning"] = description["model"]["vocab"].get("Ġmeaning", theirs.get_vocab_size())
    theirs = tokenizers.Tokenizer.from_str(json.dumps(description))
    theirs.add_special_tokens(["<s>", "</s>"])
    marks = [(mark, theirs.token_to_id(mark)) for mark in ("<s>", "</s>")]
    template = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=marks)
    theirs.post_processor = processors.Sequence([processors.ByteLevel(), template])
    assert_agrees(saved(theirs, tmp_path), theirs)


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_qwen_style_normalises_before_it_splits(form: str, tmp_path: Path) -> None:
    theirs = trained(pre_tokenizers.Split(Regex(LLAMA3_WORDS.replace("{1,3}", "")), "isolated"))
    theirs.normalizer = getattr(normalizers, form)()
    theirs.add_tokens([AddedToken("café", normalized=True)])
    assert_agrees(saved(theirs, tmp_path), theirs)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
def test_every_split_behavior(behavior: str, invert: bool, tmp_path: Path) -> None:
    theirs = trained(pre_tokenizers.Split(Regex(r"[\s,]"), behavior, invert), pre_tokenizers.Split(".", "isolated"))
    assert_agrees(saved(theirs, tmp_path), theirs)


def test_runs_of_digits_and_a_prefix_space(tmp_path: Path) -> None:
    theirs = trained(pre_tokenizers.Digits(individual_digits=False), pre_tokenizers.ByteLevel(add_prefix_space=True))
    assert_agrees(saved(theirs, tmp_path), theirs)


def test_added_tokens_strip_spaces_keep_to_words_and_prefer_the_longest(tmp_path: Path) -> None:
    theirs = trained(pre_tokenizers.ByteLevel(add_prefix_space=False))
    theirs.add_special_tokens([AddedToken("<pad>", rstrip=True), AddedToken("<mask>", lstrip=True)])
    theirs.add_tokens([AddedToken("<word>", single_word=True), "<a>", "<a><b>"])
    assert_agrees(saved(theirs, tmp_path), theirs)


def test_a_byte_order_mark_crlf_and_unknown_keys_are_accepted(tmp_path: Path) -> None:
    theirs = byte_tokenizer()
    text = json.dumps({**json.loads(theirs.to_str()), "added_by_a_tool": [{"x": 1e3}]}, indent=1)
    path = tmp_path / "mon dossier 'é'.json"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert pel.Tokenizer.load(path).encode("né") == theirs.encode("né").ids


@pytest.mark.parametrize(
    ("section", "value", "message"),
    [
        ("model", {"type": "Unigram"}, '"model.type" is "Unigram", and only byte-level BPE'),
        ("model", {"type": "BPE", "byte_fallback": True}, "SentencePiece"),
        ("model", {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}, r'merges\[0\]" needs the unknown token "b"'),
        ("model", {"type": "BPE", "vocab": {"a": 2**40}, "merges": []}, "must lie between 0 and"),
        ("normalizer", {"type": "Lowercase"}, '"normalizer" has the type "Lowercase"'),
        ("pre_tokenizer", {"type": "Metaspace"}, '"pre_tokenizer" has the type "Metaspace"'),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 65}, "limit of 64 steps"),
        ("pre_tokenizer", None, "no ByteLevel step"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"}, "not a pattern"),
        ("post_processor", {"type": "RobertaProcessing"}, '"post_processor" has the type "RobertaProcessing"'),
        (
            "post_processor",
            {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "a"}}] * 40,
                "special_tokens": {"a": {"ids": [0] * 40}},
            },
            "limit of 1024 tokens",
        ),
        ("decoder", {"type": "WordPiece"}, '"decoder" has the type "WordPiece"'),
    ],
)
def test_what_is_not_supported_is_named(section: str, value: object, message: str, tmp_path: Path) -> None:
    (tmp_path / "tokenizer.json").write_text(json.dumps({**json.loads(byte_tokenizer().to_str()), section: value}))
    with pytest.raises(pel.Error, match=message):
        pel.Tokenizer.load(tmp_path)


def test_another_kind_of_file_is_named_for_what_it_is(tmp_path: Path) -> None:
    for contents, message in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "is a Git LFS pointer"),
        (pickle.dumps({}), "is a pickle"),
        (b"<!DOCTYPE html><html>", "is a web page, not JSON"),
    ]:
        (tmp_path / "tokenizer.json").write_bytes(contents)
        with pytest.raises(pel.FileError, match=message):
            pel.Tokenizer.load(tmp_path)


def test_a_negative_id_is_refused(tmp_path: Path) -> None:
    with pytest.raises(IndexError, match="-100 is not a token id"):
        saved(byte_tokenizer(), tmp_path).decode([1, -100])
