"""Plans in words."""

from jaxpca._base.platforms import Platform, Target
from jaxpca._base.results import Explanation
from jaxpca._engine.plan import Plan, choose_plan
from jaxpca._engine.problem import Needs, Options
from jaxpca._engine.sizes import Shape
from jaxpca._input.containers import is_sparse
from jaxpca._input.table import Table
from jaxpca._numpy import plan as numpy_plan
from jaxpca._solvers.safeguard import Safeguarded


def explain_numpy(table: Table, k: int) -> Explanation:
    n, d = table.x.shape
    route, solver, reason = numpy_plan.choose_plan(n, d, k, is_sparse(table.x))
    return Explanation(
        route=route,
        solver=solver,
        implementation="numpy",
        repair="deflation in 64 bits",
        reasons=("Host data on a CPU goes to BLAS and LAPACK, so nothing is compiled.", reason),
    )


def _later_rounds(plan: Plan) -> str:
    first, fallback = plan.first, plan.fallback
    if fallback is None:
        has_safeguard = isinstance(first.solver, Safeguarded)
        return "deflation, and eigh if topk fails" if has_safeguard else "deflation"
    if first.deflates:
        return f"deflation, and {fallback.solver.name} if {first.solver.name} fails"
    return f"deflation with {fallback.solver.name}"


def explain_program(
    shape: Shape, options: Options, platform: Platform, *reasons: str
) -> Explanation:
    plan = choose_plan(shape, options, Needs(), Target(platform, exported=False))
    return Explanation(
        route=plan.first.route,
        solver=plan.first.solver.name,
        implementation=plan.fusion.implementation if plan.fusion else "xla",
        repair=_later_rounds(plan),
        reasons=(*reasons, *plan.reasons),
    )
