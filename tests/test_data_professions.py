"""Profession lists: titles as typed, their spellings, and list files as people save them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.data.inflection import pluralize, singularize
from geep_nb.data.matching import ProfessionMatcher
from geep_nb.data.professions import add_article, list_spellings, load_professions
from geep_nb.errors import InputError

TYPED_TITLES = [
    "X-ray operator",
    "iOS engineer",
    "non-executive director",
    "PhD candidate",
    "QA/QC inspector",
    "Jr. DevOps Analyst",
    "NICU nurse",
    "M&A lawyer",
    ".NET architect",
    "C# programmer",
    "LPN",
    "children’s author",
    "Chief Legal Officer (CLO)",
    "911 operator",
    "French teacher",
    "boss",
    "chassis",
    "inside sales",
]


def list_texts(professions):
    return [spelling.text for spelling in list_spellings(professions)]


def load_file(tmp_path, content, name="jobs.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_professions(tmp_path / name)


def test_titles_keep_their_spelling(tmp_path):
    professions = load_file(tmp_path, "\n".join(TYPED_TITLES), "jobs.txt")
    assert sorted(professions) == sorted(TYPED_TITLES)
    assert professions == load_professions(TYPED_TITLES)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Nurse", "nurse"),
        ("NURSE", "nurse"),
        ("COOK", "cook"),
        ("Staff Nurse", "staff nurse"),
        ("Front-End Developer", "front-end developer"),
        ("Children’s Librarian", "children’s librarian"),
        ("hr manager", "HR manager"),
        ("ICU NURSE", "ICU nurse"),
        ("Nurses", "nurse"),
        ("SECRETARIES", "secretary"),
        ("Midwives", "midwife"),
        ("Salespeople", "salesperson"),
        ("Bosses", "boss"),
        ("RNs", "RN"),
        ("Registered Nurses", "registered nurse"),
        ("Cooks, Restaurant", "cook, restaurant"),
        ("Supervisors of Retail Workers", "supervisor of retail workers"),
    ],
)
def test_case_and_number_are_normalized(entry, expected):
    assert load_professions([entry]) == [expected]
    assert entry in list_texts([expected])


def test_coordinated_plurals_are_split():
    assert load_professions(["Hosts and Hostesses, Restaurant"]) == ["host", "hostess"]
    assert load_professions(["Parks and Gardens Manager"]) == ["parks and gardens manager"]


WORDS = st.builds(
    lambda word, convert_case: convert_case(word),
    st.sampled_from(["nurse", "nurses", "x", "ray", "iOS", "hr", "of", "men", "boss", "o'clock", "C++", "(UK)", "II"]),
    st.sampled_from([str, str.lower, str.upper, str.capitalize]),
)
TITLES = st.builds(str.join, st.sampled_from([" ", "-", "/"]), st.lists(WORDS, min_size=2, max_size=3))


@given(st.lists(TITLES, min_size=1, max_size=5))
def test_every_typed_title_is_a_spelling(titles):
    professions = load_professions(titles)
    assert set(titles) <= set(list_texts(professions))
    assert load_professions(titles[::-1]) == professions


@given(st.lists(TITLES, min_size=1, max_size=5))
def test_matcher_finds_every_spelling(titles):
    professions = load_professions(titles)
    texts = list_texts(professions)
    assert ProfessionMatcher(professions).count_spellings(texts) == dict.fromkeys(texts, 1)


def test_builtin_list_round_trips_through_plurals():
    professions = load_professions()
    assert len(professions) == 458
    assert [singularize(pluralize(profession)) for profession in professions] == professions
    assert load_professions(professions) == professions


def test_spellings_cover_hyphens_and_apostrophes():
    assert list_texts(["taxi driver"])[0] == "taxi driver"
    assert {"taxi-driver", "Taxi Driver", "Taxi driver", "TAXI DRIVERS"} <= set(list_texts(["taxi driver"]))
    assert {"x-ray technician", "X-Ray Technician", "X ray technician"} <= set(list_texts(["X-ray technician"]))
    assert "children's author" in list_texts(["children’s author"])


def test_spellings_exclude_ordinary_words():
    assert list_texts(["IT"]) == ["IT"]
    assert "his" not in list_texts(["hi"])
    assert list_texts(["DON"]) == ["DON", "DONs"]


@pytest.mark.parametrize("phrase", ["an RN", "an X-ray operator", "an M&A lawyer", "a UX designer", "a Union Rep"])
def test_article_follows_pronunciation(phrase):
    assert add_article(phrase.split(" ", 1)[1]) == phrase


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffProfession\r\n\r\n WELDER \r\nTaxi_Driver\r\nwelder\r\nattache\u0301",
        '"welder",\n"Taxi Drivers",\n"Attaché",\n',
        "1. welder\n2) taxi driver\n10.attaché\n",
        "• welder\n- taxi driver\n* attaché.\n",
        "•\twelder\n1.\ttaxi driver\n\uf0b7\tattaché\n",
        "# Trades\nwelder # metal, mostly\ntaxi driver\nattaché\n",
        "wel\u00adder\u200b\n\u200etaxi\u00a0driver\nattaché\u2060\n",
        "Position\nwelder\ntaxi driver\nattaché\n",
        "sep=;\nprofession\nwelder\ntaxi driver\nattaché\n",
        "Staff report\n\nOccupation\nwelder\ntaxi driver\nattaché\n",
        "Job Title,Count\r\nWelder,3\r\nTaxi Driver,4\r\nAttaché,1\r\n",
        "Export\nName;job_title\nKim;welder\nSam;taxi driver\nLee;attaché\n;\n",
        "Code\tReported Job Title\n1\tWelder\n2\tTaxi Driver\n3\tAttaché\n",
        "```csv\nid,role\n1,welder\n2,taxi driver\n3,attaché\n```\n",
    ],
)
def test_list_file_layouts_give_the_same_titles(tmp_path, content):
    assert load_file(tmp_path, content) == ["attaché", "taxi driver", "welder"]


def test_title_may_contain_a_comma(tmp_path):
    assert load_file(tmp_path, 'director, sales\n"chef, owner"\n') == ["chef, owner", "director, sales"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("welder\nshe\nIT\nand\nFather\n", "'she', 'IT', 'and', 'Father'"),
        ("welder\n医生\nврач\n", "'医生', 'врач'.*Latin"),
        ("welder\n123\n", "'123'.*no letter"),
        ("welder\nN/A\n", "'N/A'.*placeholder"),
        ("w" * 151, "at most 150"),
        ("welder, cook\n", "Line 1 .* several values"),
        ("cook\nwelder,3\n", "Line 2 .* several values"),
        ('"welder\ncook"\n', "Line 1 .* unmatched quote"),
        ("welder\nprofession\ncook\n", "'welder' above its header"),
        ("profession\n", "is empty"),
        ("welder".encode("utf-16"), "UTF-8"),
        ("\n".join(f"grade{index} clerk" for index in range(5001)), "5,001 titles"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_invalid_list_is_rejected_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        load_file(tmp_path, content)
    assert "jobs.csv" in str(error_info.value)


def test_gendered_job_titles_are_accepted():
    assert load_professions(["Waiter", "Foremen"]) == ["foreman", "waiter"]


def test_paper_list_has_303_titles(real_data):
    professions = load_professions("paper")
    assert len(professions) == 303
    assert {"waiter", "confesses"} <= set(professions)


def test_onet_titles_load_as_typed(real_data):
    lines = (real_data / "onet" / "sample_of_reported_titles.txt").read_text(encoding="utf-8").splitlines()
    titles = random.Random(0).sample([line.split("\t")[1] for line in lines[1:]], 500)
    assert set(titles) <= set(list_texts(load_professions(titles)))
