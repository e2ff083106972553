"""The public plan, which also takes the arrays that go to a framework's integration."""

from typing import Any

from permutile.arrays.dynamo import outside_graphs, under_dynamo
from permutile.dtypes import as_dtype
from permutile.integrations import route
from permutile.layout.plan import Plan


class PermutePlan(Plan):
    """A permutation that is checked and compiled ahead of its calls. It always runs compiled code.

    The kernel is for contiguous, aligned arrays; other layouts may compile when they are first met.

    Args:
        shape: The input's shape.
        axes: As for `permute`.
        dtype: The dtype of the input and the output.
        device: Where both arrays are.
        hints: As for `kernel`. Here `block_order` lists the output's axes.
        tune: Time a few schedules for up to 3 s, and keep the fastest in the disk cache. Later calls of this
            layout class and size use it too, in any process.

    Examples:
        >>> plan = pt.PermutePlan((2, 3, 4), (2, 0, 1), "float32")
        >>> plan(np.ones((2, 3, 4), "float32")).shape
        (4, 2, 3)
    """

    __init__ = outside_graphs(Plan.__init__)

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Permutes `x`, into `out` if that is given. Both may have any strides."""
        if (integration := route(x, out)) is None:
            return Plan.__call__(self, x, out)
        if under_dynamo() and not integration.are_tensors(x, out):
            return self._call_between_graphs(x, out)
        self._check_routed(x)
        return integration.permute(x, self.axes, out=out, dtype=None)

    @outside_graphs
    def _call_between_graphs(self, x: Any, out: Any) -> Any:
        return self(x, out)

    @outside_graphs
    def check(self, x: Any, out: Any = None) -> None:
        """Raises what `plan(x, out)` would raise, and touches nothing.

        Examples:
            >>> pt.PermutePlan((2, 3), (1, 0), "float32").check(np.ones((2, 4), "float32"))
            Traceback (most recent call last):
            permutile.errors.ArgumentError: the input has shape (2, 4), but the plan is for shape (2, 3)
        """
        if (integration := route(x, out)) is not None:
            self._check_routed(x)
            integration.check(x, out)
        if integration is None or out is not None:
            Plan.check(self, x, out)

    def _check_routed(self, x: Any) -> None:
        """Only torch's tensors know their device while they are traced."""
        device = str(x.device) if hasattr(x, "__torch_function__") else self.device
        self._check_input(tuple(x.shape), as_dtype(x.dtype), device)
