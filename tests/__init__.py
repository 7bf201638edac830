import pytest

# A failed assertion in these helpers then shows its values, as one in a test does.
pytest.register_assert_rewrite("tests.support", "tests.layer", "tests.checkpoints.support")
