from koordui.core.wording import counted, listed


def test_a_long_list_names_three_and_counts_the_rest():
    assert listed("cab") == "a, b, c"
    assert listed(f"n{number:04}" for number in range(1203)) == "n0000, n0001, n0002 and 1,200 more"


def test_a_count_agrees_with_its_noun():
    assert [counted(number, "pod") for number in (0, 1, 1200)] == ["0 pods", "1 pod", "1,200 pods"]
