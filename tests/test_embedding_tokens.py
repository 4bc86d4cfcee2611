"""Token selection for WordPiece, byte-level BPE and Unigram tokenizers."""

import string
from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.data.professions import list_spellings
from geep_nb.embedding.coverage import measure_coverage
from geep_nb.embedding.tokens import add_profession_tokens, get_base_tokenizer
from geep_nb.models.tiny import WORDS, create_tiny_tokenizer

PROFESSIONS = ["C++ developer", "X-ray technician", "guard", "nurse", "plumber", "taxi driver"]
FAMILIES = ["bert", "bert-cased", "roberta", "gpt2", "albert", "xlm-roberta"]


@cache
def create_tokenizer(family):
    if family == "bert-cased":
        tokens = [*create_tiny_tokenizer("bert").get_vocab(), *string.ascii_uppercase, "Nurse"]
        tokens += [f"##{letter}" for letter in string.ascii_uppercase]
        vocabulary = {token: token_id for token_id, token in enumerate(sorted(tokens))}
        return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False)
    if family == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.printable[:94], *(f"▁{word}" for word in WORDS)]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in [*pieces, "<mask>"]])
    return create_tiny_tokenizer(family)


def select_tokens(family, professions, **options):
    tokenizer = create_tokenizer(family)
    return add_profession_tokens(tokenizer, list_spellings(professions), len(tokenizer), **options)


@cache
def get_selection(family):
    return select_tokens(family, PROFESSIONS)


def find_changed_text(selection, text):
    encoding = selection.tokenizer(text, return_offsets_mapping=True)
    token_ids = {token.id for token in selection.tokens}
    spans = zip(encoding.input_ids, encoding.offset_mapping, strict=True)
    return [text[start:end].strip() for token_id, (start, end) in spans if token_id in token_ids]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("spelling", ["nurse", "Nurse", "plumbers", "X-ray technician", "C++ developer", "Taxi Driver"])
def test_typed_spelling_holds_profession_token(family, spelling):
    (changed_text,) = find_changed_text(get_selection(family), f"he met the {spelling}, at work")
    assert changed_text in (spelling, spelling.split()[-1])


@pytest.mark.parametrize("family", FAMILIES)
def test_token_ids_are_unique_and_single_tokens_keep_their_id(family):
    base = create_tokenizer(family)
    tokenizer, tokens, _ = get_selection(family)
    assert len({token.id for token in tokens}) == len(tokens)
    assert all(token.id >= len(base) if token.is_added else token.base_ids == [token.id] for token in tokens)
    assert len(tokenizer) == len(base) + sum(token.is_added for token in tokens)
    assert tokenizer.encode("a nurse") == base.encode("a nurse")


@pytest.mark.parametrize("family", FAMILIES)
@given(words=st.lists(st.sampled_from(["nursery", "vanguard", "taxi", "he", ",", "unplumber", "c++"]), max_size=8))
def test_text_without_profession_keeps_its_ids(family, words):
    text = " ".join(words)
    assert get_selection(family).tokenizer.encode(text) == create_tokenizer(family).encode(text)


@pytest.mark.parametrize("family", ["roberta", "gpt2", "albert", "xlm-roberta"])
@given(
    parts=st.lists(st.sampled_from(["nurse", "plumber", "Taxi Driver", " ", " ", "'s", "(", ".", "ry"]), max_size=10)
)
def test_decoding_matches_base_tokenizer(family, parts):
    base = create_tokenizer(family)
    tokenizer = get_selection(family).tokenizer
    text = "".join(parts)
    assert tokenizer.decode(tokenizer.encode(text)) == base.decode(base.encode(text))


@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_match_base_tokenizer(family):
    text = "the plumber, a nurse."
    base_offsets = create_tokenizer(family)(text, return_offsets_mapping=True).offset_mapping
    offsets = get_selection(family).tokenizer(text, return_offsets_mapping=True).offset_mapping
    assert len(offsets) < len(base_offsets)
    assert {start for start, _ in offsets} <= {start for start, _ in base_offsets}
    assert {end for _, end in offsets} <= {end for _, end in base_offsets}


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_tokenizer_loads_in_own_class_and_recovers_base(family, tmp_path):
    base = create_tokenizer(family)
    get_selection(family).tokenizer.save_pretrained(tmp_path)
    tokenizer = type(base).from_pretrained(tmp_path)
    text = "The X-ray technician met a plumber."
    assert tokenizer.encode(text) == get_selection(family).tokenizer.encode(text) != base.encode(text)
    assert get_base_tokenizer(tokenizer).encode(text).ids == base.encode(text)


def test_lower_case_word_ending_is_not_replaced():
    merges = [("Ġ", "o"), ("Ġo", "x"), ("o", "x"), ("Ġ", "O"), ("ĠO", "x"), ("O", "x")]
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_letters, *map("".join, merges)]
    base = transformers.GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    selection = add_profession_tokens(base, list_spellings(["ox"], plurals=False), len(base))
    assert find_changed_text(selection, "Ox box ox") == ["Ox", "ox"]


def test_spelling_that_would_split_another_word_is_skipped():
    selection = select_tokens("roberta", ["Doc"])
    assert "split the word 'doct'" in selection.skipped["Doc"]
    assert selection.tokenizer.encode("a Doctor") == create_tokenizer("roberta").encode("a Doctor")


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_unknown_token_is_never_replaced(family):
    selection = select_tokens(family, ["護"])
    assert not selection.tokens
    assert "unknown" in selection.skipped["護"]


def test_normalized_duplicates_add_one_token():
    contents = [token.content for token in select_tokens("bert", ["plumber"]).tokens]
    assert contents == ["plumber", "plumbers"]


@pytest.mark.parametrize("family", FAMILIES)
def test_listed_head_noun_covers_longer_title(family):
    professions = ["Sr. Bus Driver", "driver"]
    selection = select_tokens(family, professions)
    coverage = measure_coverage(create_tokenizer(family), selection.tokenizer, selection.tokens, professions)
    assert find_changed_text(selection, "a Sr. Bus Driver") == ["Driver"]
    assert [status.lower() for status in coverage.status] == ["covered through driver", "covered"]


def test_caller_can_merge_every_title():
    selection = select_tokens("bert", ["bus driver", "driver"], use_head_nouns=False)
    assert find_changed_text(selection, "a bus driver met a driver") == ["bus driver", "driver"]


@pytest.mark.parametrize("family", FAMILIES)
def test_without_merging_no_token_is_added(family):
    selection = select_tokens(family, ["bus driver", "den mother", "plumber"], merge=False)
    assert len(selection.tokenizer) == len(create_tokenizer(family))
    assert find_changed_text(selection, "a bus driver met a den mother and a plumber") == ["driver"]
    assert {"plumber", "den mother"} <= set(selection.skipped)
    assert "bus driver" not in selection.skipped


@pytest.mark.parametrize("family", FAMILIES)
def test_added_ids_start_after_unused_embeddings(family):
    base = create_tokenizer(family)
    selection = add_profession_tokens(base, list_spellings(["plumber"]), len(base) + 3)
    assert selection.tokens[0].id == len(base) + 3
    assert selection.tokens[0].id in selection.tokenizer.encode("a plumber")


def test_coverage_names_spellings_that_need_a_leading_space():
    selection = get_selection("roberta")
    coverage = measure_coverage(create_tokenizer("roberta"), selection.tokenizer, selection.tokens, PROFESSIONS)
    limited_spellings = coverage.set_index("profession").mid_sentence_only
    assert "Nurse" in limited_spellings["nurse"]
    assert not find_changed_text(selection, "Nurse")
    assert limited_spellings["plumber"] == []
    assert find_changed_text(selection, "Plumber") == ["Plumber"]


@pytest.mark.parametrize("family", FAMILIES)
def test_word_merging_covers_title_through_unlisted_head_noun(family):
    selection = select_tokens(family, ["bus driver", "master plumber"], merge="words")
    assert find_changed_text(selection, "a bus driver met a master plumber") == ["driver", "plumber"]
