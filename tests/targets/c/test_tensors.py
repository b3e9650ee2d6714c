import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quantize_tool.targets.c.program import new_tensor


def elements(tensor):
    """The place in its buffer of each element."""
    return tensor.offset + np.tensordot(tensor.strides, np.indices(tensor.shape), 1)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_reshaped_view_holds_the_same_elements_and_is_found_whenever_one_exists(shape, data):
    x = new_tensor(shape, data.draw(st.permutations(range(len(shape)))))
    x = x.sliced(0, range(shape[0])[:: data.draw(st.sampled_from([1, 2, -1]))])
    sizes = data.draw(st.permutations([*x.shape, 1]))
    cut = data.draw(st.integers(0, len(sizes)))
    wanted = [int(np.prod(sizes[:cut])), *sizes[cut:]]
    expected = elements(x).reshape(wanted)
    is_strided = all(len(set(np.diff(expected, axis=a).flat)) < 2 for a in range(len(wanted)))
    found = x.reshaped(wanted)
    assert (found is not None) == is_strided
    if found:
        assert np.array_equal(elements(found), expected)
        assert found.extent == range(expected.min(), expected.max() + 1)
