import pytest

from hf_cbamr.data.labels import parse_number, rank_labels


@pytest.mark.parametrize(
    "order",
    [
        ["1", "2", "10"],
        ["-2", "-0.5", "0", "0.25"],
        ["0-3", "4-12", "13-19", "61+"],
        ["under 18", "18 to 64", "over 64"],
        ["<4", "4 to <13", "13+"],
        ["grade-1", "Grade-2", "grade-10"],
        ["-1_bad", "0_none", "2_mild", "10_severe"],
        ["1 star", "2 stars"],
        ["False", "True"],
    ],
)
def test_numbers_in_names_give_the_order(order):
    assert rank_labels(order[::-1]) == (order, list(range(len(order)))[::-1])


@pytest.mark.parametrize("names", [["mild", "none", "severe"], ["covid19", "h1n1"], ["1a", "1b"], ["1", "2", "n/a"]])
def test_other_names_are_listed_and_never_sorted(names):
    with pytest.raises(ValueError, match="--labels") as error:
        rank_labels(names)
    assert all(name in str(error.value) for name in names)


def test_spellings_of_one_class_are_merged():
    assert rank_labels(["01", "1.0", "1", "2,5"]) == (["1", "2.5"], [0, 0, 0, 1])
    assert rank_labels(["NONE", " Le\u0301ger"], labels=["none", "léger"])[1] == [0, 1]
    assert rank_labels(["2", "1.0"], labels=[2, 1]) == (["2", "1"], [0, 1])


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1,250.5", 1250.5),
        ("1.250,5", 1250.5),
        ("1\xa0250,5", 1250.5),
        ("0,333", 0.333),
        ("1,250", None),
        ("nan", None),
    ],
)
def test_numbers_are_read_unless_ambiguous(text, number):
    assert parse_number(text) == number


def test_declared_names_give_the_order_unless_they_are_alphabetical():
    assert rank_labels(["mild"], declared=["none", "mild"]) == (["none", "mild"], [1])
    assert rank_labels(["1", "10", "2"], declared=["1", "10", "2"])[0] == ["1", "2", "10"]
    with pytest.raises(ValueError, match="no evident order"):
        rank_labels(["mild", "none"], declared=["mild", "none"])


def test_the_names_of_bins_alone_classify_new_numbers_in_either_direction():
    ages = ["-1", "12.99", "13", "19.5", "20", "200"]
    names, ranks = rank_labels(ages, bins=[13, 20])
    assert (names, ranks) == (["<13", "13 to <20", "20+"], [0, 0, 1, 1, 2, 2])
    for bins in (None, [13, 20]):
        assert rank_labels(ages, labels=names, bins=bins)[1] == ranks
        assert rank_labels(ages, labels=names[::-1], bins=bins)[1] == [2, 2, 1, 1, 0, 0]
    assert rank_labels(ages, labels=["child", "teen", "adult"], bins=[13, 20]) == (["child", "teen", "adult"], ranks)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "c", "c"], {"labels": ["a", "b"]}, r"'c' \(2 rows\)"),
        (["a"], {"labels": ["a", "A"]}, "more than once"),
        (["a"], {"labels": "a,b"}, "must be a list"),
        (["1", "1"], {}, "at least two"),
        ([str(number) for number in range(1001)], {}, "limit is 1,000"),
        (["1"], {"bins": [3, 3]}, "increasing"),
        (["old"], {"bins": [3]}, "'old'"),
        (["1"], {"bins": [3], "labels": ["a", "b", "c"]}, "makes 2 classes"),
        (["10"], {"labels": ["0-10", "10-20"]}, "'10'"),
    ],
)
def test_mistakes_are_named(values, options, message):
    with pytest.raises(ValueError, match=message):
        rank_labels(values, **options)
