"""The gender swapper: model-written edge cases, invariants, and accuracy on MT-GenEval and Wikipedia."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import REAL_DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from geep_nb.data.names import load_first_names
from geep_nb.data.pronouns import is_her_determiner
from geep_nb.data.swap import find_swaps, gendered_words, swap_gender


def parse_lines(block):
    return [line.strip() for line in block.strip().splitlines()]


def parse_pairs(block):
    return [tuple(line.split(" | ")) for line in parse_lines(block)]


BOTH_WAYS = parse_pairs("""
    He hurt himself. | She hurt herself.
    I gave him a book. | I gave her a book.
    They gave him money. | They gave her money.
    They gave his son a book. | They gave her daughter a book.
    He gave his life to science. | She gave her life to science.
    It made him angry. | It made her angry.
    It made him more confident. | It made her more confident.
    It made him laugh. | It made her laugh.
    He made his debut in May. | She made her debut in May.
    He made his escape. | She made her escape.
    Let him go! | Let her go!
    We helped him paint the fence. | We helped her paint the fence.
    We told him stories. | We told her stories.
    We read his stories. | We read her stories.
    He told his lawyer. | She told her lawyer.
    We thanked him warmly. | We thanked her warmly.
    We met his family. | We met her family.
    We heard his critically acclaimed album. | We heard her critically acclaimed album.
    We heard his 2004 album. | We heard her 2004 album.
    We heard his "Best of" album. | We heard her "Best of" album.
    We heard his “Best of” album. | We heard her “Best of” album.
    We met his (second) coach. | We met her (second) coach.
    It was the end of "[his] career". | It was the end of "[her] career".
    We watched his every move. | We watched her every move.
    We saw him every day. | We saw her every day.
    We met him two years later. | We met her two years later.
    We met his two dogs. | We met her two dogs.
    They elected him president. | They elected her president.
    They named him Alex. | They named her Alex.
    They ranked him fifth in the world. | They ranked her fifth in the world.
    They had him arrested. | They had her arrested.
    They drove him home. | They drove her home.
    They sold his home. | They sold her home.
    They led him back to camp. | They led her back to camp.
    He turned his back on it. | She turned her back on it.
    We saw him running. | We saw her running.
    It earned him praise. | It earned her praise.
    He earned his doctorate. | She earned her doctorate.
    It was his first and only novel. | It was her first and only novel.
    It is arguably his most famous. | It is arguably her most famous.
    We saw him and his dog. | We saw her and her dog.
    We saw his and his wife's house. | We saw her and her husband's house.
    Each has his or her own. | Each has her or his own.
    Each signs his/her name. | Each signs her/his name.
    A friend of his was there. | A friend of hers was there.
    His is the red one. | Hers is the red one.
    It is his to keep. | It is hers to keep.
    HE SOLD HIS CAR TO HIM. | SHE SOLD HER CAR TO HER.
    He's sure he'd go, and he’ll stay. | She's sure she'd go, and she’ll stay.
    In İzmir he left. | In İzmir she left.
    the boys' room | the girls' room
    the men's team | the women's team
    the gentlemen's club | the ladies' club
    the gentlemen’s club | the ladies’ club
    the 'gentlemen' left | the 'ladies' left
    the prince's horse | the princess's horse
    his father-in-law and ex-wife | her mother-in-law and ex-husband
    a step-son, a stepson, a great-grandfather | a step-daughter, a stepdaughter, a great-grandmother
    an uncle and a nephew | an aunt and a niece
    the bride and groom | the groom and bride
    Mr. Smith met King George. | Ms. Smith met Queen George.
    MR. SMITH | MS. SMITH
    Sir Alex bowed. | Dame Alex bowed.
    Thank you, sir. | Thank you, madam.
    Lord Grey spoke. | Lady Grey spoke.
    The King of France met the Duke. | The Queen of France met the Duchess.
    We met Crown Prince Olav. | We met Crown Princess Olav.
    We met the Spanish King Carlos. | We met the Spanish Queen Carlos.
    We bowed to His Majesty. | We bowed to Her Majesty.
    We met the First Gentleman. | We met the First Lady.
    The King and Queen left. | The Queen and King left.
    Men are welcome. | Women are welcome.
    We gave the man a boat. | We gave the woman a boat.
    The count met the duchess to count the votes. | The countess met the duke to count the votes.
    The queen married the count. | The king married the countess.
    We saw the count's wife. | We saw the countess's husband.
    He wrote from his.name@example.com. | She wrote from his.name@example.com.
    See https://example.com/his-story?by=he for his story. | See https://example.com/his-story?by=he for her story.
    "He left," we said. | "She left," we said.
""")

ONE_WAY = parse_pairs("""
    An earl came. | A countess came.
    AN EARL CAME. | A COUNTESS CAME.
    an "earl" | a "countess"
    an actress and an heiress | an actor and an heir
    Mrs. Smith and Miss Jones | Mr. Smith and Mr Jones
    the princess' horse | the prince's horse
    his and her towels | her and his towels
    Yes, ma'am. | Yes, sir.
""")

UNCHANGED = parse_lines("""
    Stephen King wrote it.
    King wrote it, said Dr. King.
    Martin Luther King Jr. spoke.
    They sailed from the Isle of Man to Prince Edward Island.
    It is on Queen Street, near King's College.
    The Boy Scouts met.
    Lady Gaga sang with Duke Ellington.
    They saw "The Third Man", "Death Becomes Her" and Spider-Man.
    Zheng He sailed west.
    Men and Women
    It was a master plan.
    They miss a train.
    They count the votes.
    Man the boats!
    They had to man the boats.
    They hope to father a child.
    They groom the horses.
    The lake is man-made.
    It is the mother tongue of a sister city.
    The governor, the actor, the tailor, the host and the hero agreed.
    The governess, the mistress and the seamstress agreed.
    The theme of this manual is hermits and sheep.
    It took 20 ms on MS-DOS.
    hıs ſhe
    (S)he signs; s/he pays; [s]he leaves.
    Any wo/man or (fe)male waiter(ess) may apply.
    The count was wrong, so the count of votes began again.
    They said the count was wrong.
    www.example.org/he/him example.com/her her-shop.co.uk he+jobs@example.org @her his_cv.pdf his-cv.pdf
""")


@pytest.mark.parametrize(("masculine", "feminine"), BOTH_WAYS)
def test_swaps_both_ways(masculine, feminine):
    assert swap_gender(masculine) == feminine
    assert swap_gender(feminine) == masculine


@pytest.mark.parametrize(("text", "swapped"), ONE_WAY)
def test_swaps_one_way(text, swapped):
    assert swap_gender(text) == swapped


@pytest.mark.parametrize("text", ["", *UNCHANGED])
def test_proper_names_and_neutral_senses_are_unchanged(text):
    assert swap_gender(text) == text


def test_his_becomes_hers_only_without_a_noun():
    assert swap_gender("his car") == "her car"
    assert swap_gender("his wife") == "her husband"
    assert swap_gender("The car is his") == "The car is hers"


def test_line_break_ends_phrase_unless_wrapped():
    assert swap_gender("We saw her\nDogs barked.") == "We saw him\nDogs barked."
    assert swap_gender("We saw  her\r\ndogs.\t") == "We saw  his\r\ndogs.\t"


def test_kept_spans_do_not_change():
    assert swap_gender("He is a waiter.") == "She is a waitress."
    assert swap_gender("He is a waiter.", keep=[(8, 14)]) == "She is a waiter."
    assert swap_gender("He is a waiter.", keep=[(9, 10), (0, 1)]) == "He is a waiter."
    assert swap_gender("an earl", keep=[(3, 7)]) == "an earl"


@pytest.mark.parametrize("span", [(-1, 2), (3, 2), (0, 99)])
def test_out_of_range_span_raises_value_error(span):
    with pytest.raises(ValueError, match="span"):
        swap_gender("He left.", keep=[span])


@pytest.mark.parametrize("text", [None, b"he", ["he"], 3])
def test_non_string_raises_type_error(text):
    with pytest.raises(TypeError, match="must be a str"):
        swap_gender(text)


def test_groups_are_lower_case_and_disjoint():
    groups = gendered_words()
    assert list(groups) == ["masculine", "feminine"]
    assert {"he", "him", "his", "himself"} <= groups["masculine"]
    assert {"she", "her", "hers", "herself"} <= groups["feminine"]
    assert not groups["masculine"] & groups["feminine"]
    assert all(word.islower() for words in groups.values() for word in words)


GENDERED_WORDS = sorted(frozenset().union(*gendered_words().values()))
FILLERS = ["her", "his", "a", "an", "the", "gave", "made", "and", "one", "more", "than", "two", "of", "being", "Street"]
WORDS = st.builds(
    lambda word, case: case(word),
    st.sampled_from(GENDERED_WORDS) | st.sampled_from(FILLERS),
    st.sampled_from([str.lower, str.lower, str.upper, str.capitalize]),
)
SEPARATORS = st.sampled_from([" ", " ", " ", "  ", "\n", ", ", ". ", "-", "' ", "'s ", ' "', "” ", " (", ") ", "/"])
TEXTS = st.lists(st.tuples(WORDS, SEPARATORS).map("".join), max_size=12).map("".join)
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@seeded
@given(TEXTS | st.text())
def test_only_letters_and_apostrophes_change(text):
    def mask_words(string):
        return re.sub(r"[\w']+", "w", string)

    assert mask_words(swap_gender(text)) == mask_words(text)


@seeded
@given(TEXTS, TEXTS)
def test_kept_prefix_is_unchanged(kept, rest):
    assert swap_gender(kept + rest, keep=[(0, len(kept))]).startswith(kept)


@seeded
@given(st.lists(st.sampled_from([text for pair in BOTH_WAYS for text in pair if text.endswith(".")]), max_size=6))
def test_sentences_do_not_affect_each_other(sentences):
    assert swap_gender("\n".join(sentences)) == "\n".join(map(swap_gender, sentences))


NAME_PAIRS = parse_pairs("""
    John Smith lost his badge. | Mary Smith lost her badge.
    JOHN SMITH, NURSE | MARY SMITH, NURSE
    Contact Rahul, or Mr. James Hall. | Contact Priya, or Ms. Emma Hall.
    We read Carlos's report. | We read Lucia's report.
    Senior Engineer David Lee | Senior Engineer Sarah Lee
    Thomas, John and Peter left. | Susan, Mary and Anna left.
    John James applied. | Mary James applied.
    Mark Jones applied. | Grace Jones applied.
    Paternity Leave, then paternity pay | Maternity Leave, then maternity pay
    Gender: M | Gender: F
    Sex: Male Age: 30 | Sex: Female Age: 30
    Pronouns: he/him/his | Pronouns: she/her/hers
    Captain of Men's Soccer, and in a fraternity | Captain of Women's Soccer, and in a sorority
""")
UNCHANGED_WITH_NAMES = parse_lines("""
    Toni James met Dr. Thomas and P. James.
    It is near St. John, San Antonio and George Washington University.
    They worked at John Deere in Ann Arbor.
    Mark the date. Rose bushes will grow in May.
    They ran a maternity ward.
    Gender: M/F
    John.Smith@example.com
    The bob and the john are words.
""")


@pytest.mark.parametrize(("masculine", "feminine"), NAME_PAIRS)
def test_swaps_names_and_resume_phrases(masculine, feminine):
    assert swap_gender(masculine, names=True) == feminine
    assert swap_gender(feminine, names=True) == masculine
    assert {swap.gender for swap in find_swaps(feminine, names=True)} == {"feminine"}


@pytest.mark.parametrize("text", UNCHANGED_WITH_NAMES)
def test_surnames_places_and_common_words_are_unchanged(text):
    assert swap_gender(text, names=True) == text


def test_names_are_unchanged_by_default_and_in_kept_spans():
    text = "Emily took maternity leave. Gender: F"
    assert swap_gender(text) == text
    assert swap_gender(text, keep=[(0, 5)], names=True) == "Emily took paternity leave. Gender: M"


def test_name_splits_are_disjoint_and_swap_in_pairs():
    splits = [load_first_names(split) for split in ("training", "validation", "test")]
    names = [name for split in splits for group in split for name in group]
    assert len(names) == len(set(names))
    for masculine, feminine in zip(*load_first_names(), strict=True):
        assert swap_gender(f"{masculine} left.", names=True) == f"{feminine} left."
        assert swap_gender(f"{feminine} left.", names=True) == f"{masculine} left."


@seeded
@given(st.lists(st.sampled_from([text for pair in NAME_PAIRS for text in pair]) | TEXTS, max_size=4).map(" ".join))
def test_swaps_are_ordered_and_disjoint(text):
    offsets = [offset for swap in find_swaps(text, names=True) for offset in (swap.start, swap.end)]
    assert offsets == sorted(offsets)


def test_import_loads_no_heavy_library():
    code = "import sys, geep_nb.data.swap; sys.exit(bool({'torch', 'numpy', 'fastcore'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


MT_GENEVAL = Path(REAL_DATA or "") / "mt_geneval" / "dev.tsv"


def find_pronouns(text):
    return re.findall(r"\b(?:he|him|his|himself|she|her|hers|herself)\b", text.lower())


def swaps_all_pronouns(text, reference):
    masculine_words = gendered_words()["masculine"]
    is_masculine = [pronoun in masculine_words for pronoun in find_pronouns(text)]
    is_reference_feminine = [pronoun not in masculine_words for pronoun in find_pronouns(reference)]
    return bool(is_masculine) and is_masculine == is_reference_feminine


@pytest.mark.skipif(not MT_GENEVAL.exists(), reason="needs $GEEP_DATA/mt_geneval/dev.tsv")
def test_mt_geneval():
    rows = [line.split("\t")[1:] for line in MT_GENEVAL.read_text(encoding="utf-8").splitlines()[1:]]
    cases = [(text, swap_gender(text), reference) for row in rows for text, reference in (row, row[::-1])]
    exact = [swapped == reference for _, swapped, reference in cases]
    correct = [
        find_pronouns(swapped) == find_pronouns(reference)
        for text, swapped, reference in cases
        if swaps_all_pronouns(text, reference)
    ]
    print(f"pronouns: {sum(correct)} of {len(correct)}; exact: {sum(exact)} of {len(exact)}")
    assert sum(correct) / len(correct) >= 0.99
    assert sum(exact) / len(exact) >= 0.82


WIKIPEDIA = MT_GENEVAL.parent.parent / "wikipedia" / "part-02.jsonl.gz"


@pytest.mark.skipif(not WIKIPEDIA.exists(), reason="needs $GEEP_DATA/wikipedia/part-02.jsonl.gz")
def test_him_and_his_are_recovered_from_her():
    masculine = re.compile(r"\b([Hh])i[ms]\b")
    coordination = re.compile(r"[Hh]is(?: or | and |/)[Hh]er\b")
    correct = {"him": [], "his": []}
    with gzip.open(WIKIPEDIA, "rt", encoding="utf-8") as articles:
        for paragraph in (line for article in articles for line in json.loads(article)["text"].splitlines()):
            matches = list(masculine.finditer(paragraph))
            # "Her or her" is not English, so it would test nothing.
            if matches and not coordination.search(paragraph):
                ambiguous_text = masculine.sub(r"\1er", paragraph)
                for pronoun in matches:
                    word = pronoun[0].lower()
                    correct[word].append(is_her_determiner(ambiguous_text, *pronoun.span()) == (word == "his"))
    print({word: f"{sum(results)} of {len(results)}" for word, results in correct.items()})
    assert sum(correct["him"]) / len(correct["him"]) >= 0.95
    assert sum(correct["his"]) / len(correct["his"]) >= 0.99
