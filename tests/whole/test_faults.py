"""Those of `cases/faults.py` that no other test covers. `make test-cases` runs them all."""

import pytest

from ..cases import faults

fresh = faults.fresh

test_searchsorted_with_nan = faults.test_searchsorted_with_nan_at_the_end
test_call_after_fork = faults.test_call_after_fork
test_each_replay_draws_anew = pytest.mark.cuda(faults.test_each_replay_of_a_capture_draws_anew)
test_collecting_a_program = pytest.mark.cuda(
    faults.test_collecting_a_program_leaves_a_capture_alone
)
test_weights_that_change = pytest.mark.cuda(faults.test_weights_that_change_just_before_a_capture)
