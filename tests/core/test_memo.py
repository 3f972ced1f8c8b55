from koordui.core.memo import Memo


def test_a_result_is_reused_only_for_equal_inputs_under_the_same_key():
    memo, computed = Memo(), []

    def total(numbers):
        computed.append(numbers)
        return sum(numbers)

    calls = [("a", [1, 2]), ("a", [1, 2]), ("b", [1, 2]), ("a", [5]), ("b", [1, 2])]
    assert [memo.get(key, numbers, total) for key, numbers in calls] == [3, 3, 3, 5, 3]
    assert computed == [[1, 2], [1, 2], [5]]
    assert (memo.latest("a"), memo.latest("c")) == (5, None)


def test_many_results_are_reused_one_by_one_and_unused_ones_are_forgotten():
    memo, computed = Memo(), []

    def upper(text):
        computed.append(text)
        return text.upper()

    memo.get_many(1, {"same": "a", "edited": "b", "deleted": "c"}, upper)
    assert memo.get_many(1, {"same": "a", "edited": "x"}, upper) == {"same": "A", "edited": "X"}
    memo.get_many(1, {"deleted": "c"}, upper)
    assert computed == ["a", "b", "c", "x", "c"]
