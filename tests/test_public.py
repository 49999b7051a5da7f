"""What programs rely on. Entries may be added here, and never changed or removed."""

import dataclasses
import inspect
import re
import subprocess
import sys

import jaxpca
import jaxpca.plot
import jaxpca.sklearn
from tests.reference import ROOT

DATA = "center=True, weights=None, ddof=1"
ITERATIVE = "init=None, key=None, tol=None, max_steps=None"
FIT = f"solver='auto', center=True, scale=False, weights=None, ddof=1, {ITERATIVE}"
FUSED = "implementation='auto'"
SIGNATURES = {
    "center": "x, /, *, weights=None",
    "covariance": f"x, /, *, {DATA}",
    "fit": f"x, /, n_components=None, *, {FIT}, {FUSED}",
    "fit_batch": f"x, /, n_components=None, *, {FIT}, {FUSED}",
    "explain": f"x, /, n_components=None, *, platform=None, {FIT}, {FUSED}",
    "fit_covariance": "cov, /, n_components=None, *, mean=None, n_samples=None, solver='auto', "
    f"scale=False, ddof=1, {ITERATIVE}, {FUSED}",
    "transform": "model, x, /, *, whiten=False, weights=None",
    "inverse_transform": "model, scores, /, *, whiten=False",
    "components_for_variance": "model, fraction, /",
    "eigenpairs": "a, /, k=None, *, which='largest', like=None, solver='auto', "
    f"{ITERATIVE}, {FUSED}",
    "fit_groups": f"x, labels, /, n_components=None, *, n_groups=None, {FIT}",
    "fit_kernel": f"kernel, /, n_components, *, solver='auto', {DATA}, "
    "key=None, tol=None, max_steps=None",
    "principal_angles": "a, b, /",
    "align": "model, reference, /",
    "truncate": "model, n_components, /",
    "summary": "model, /",
    "hotelling_t2": "model, x, /",
    "q_residual": "model, x, /",
    "noise_variance": "model, x, /, *, weights=None",
    "log_likelihood": "model, x, noise_variance, /",
    "projection_variance": f"directions, x, /, *, {DATA}",
    "reconstruction_error": f"directions, x, /, *, {DATA}",
    "lagrangian": f"directions, multipliers, x, /, *, {DATA}",
    "maximize_variance": "x, /, n_components=1, *, method='conjugate', step_size=None, "
    f"{ITERATIVE}, history=False, center=True, scale=False, weights=None, ddof=1",
    "ascent_step": f"directions, x, /, step_size, *, {DATA}",
    "verify": "model_or_directions, x, /, *, tol=None, key=None, center=None, weights=None, "
    "ddof=None, subspace=False",
    "projector": f"x, /, n_components, *, {FIT}",
    "whitening_matrix": "x, /, *, n_components=None, ridge=0.0, solver='auto', center=True, "
    "scale=False, weights=None, ddof=1",
    "matrix_function": "f, a, /",
    "init_moments": "n_features, /, *, rank=None, dtype=None",
    "update_moments": "moments, x, /, *, weights=None, decay=None, axis_name=None",
    "power_step": "directions, x, /, *, center=True, weights=None",
    "merge_moments": "a, b, /",
    "psum_moments": "moments, axis_name, /",
    "fit_moments": "moments, /, n_components=None, *, solver='auto', center=True, scale=False, "
    f"ddof=1, {ITERATIVE}",
    "fit_stream": "source, /, n_components=None, *, rank=None, chunk_rows=None, "
    f"progress=False, {FIT}",
    "fit_missing": f"x, /, n_components, *, {FIT}",
    "impute": "model, x, /",
    "save": "path, model_or_moments, /",
    "load": "path, /",
    "scree": "model, /, *, cumulative=True, log=False, ax=None",
    "scores": "model, x, /, *, labels=None, components=(0, 1), loadings=False, "
    "feature_names=None, ax=None",
    "convergence": "result, /, *, quantity='residual', ax=None",
    "PCA": "n_components=None, *, copy=True, whiten=False, svd_solver='auto', tol=0.0, "
    "iterated_power='auto', n_oversamples=10, power_iteration_normalizer='auto', random_state=None",
}
FIELDS = {
    "PCAResult": "components explained_variance explained_variance_ratio singular_values mean "
    "scale total_variance n_samples info ddof centered allows_missing feature_names "
    "mean_remainder",
    "KernelPCAResult": "scores explained_variance explained_variance_ratio coefficients "
    "kernel_mean total_variance n_samples info ddof centered feature_names mean_remainder",
    "Eigenpairs": "values vectors info",
    "Summary": "standard_deviations shares cumulative_shares loadings feature_names",
    "Info": "converged steps residual",
    "AscentResult": "components explained_variance explained_variance_ratio info history scale",
    "History": "objective residual",
    "Verification": "ok certified orthonormality residual decorrelation optimality_gap angle_bound "
    "component_angles",
    "Moments": "count mean feature_names",
    "Sketch": "count mean feature_names",
    "Explanation": "route solver implementation repair reasons",
}


def describe(value):
    if dataclasses.is_dataclass(value):
        assert all(field.kw_only for field in dataclasses.fields(value))
        return " ".join(f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


def test_names_signatures_and_fields():
    modules = jaxpca, jaxpca.plot, jaxpca.sklearn
    found = {name: describe(getattr(module, name)) for module in modules for name in module.__all__}
    assert found == SIGNATURES | FIELDS


def test_importing_loads_no_extra_and_a_missing_one_is_named():
    script = """
import sys, jaxpca
assert not {"sklearn", "matplotlib", "tqdm", "threadpoolctl"} & set(sys.modules)
jaxpca.fit([[1, 2], [3, 5]])
assert "narwhals" not in sys.modules
sys.modules.update({"sklearn": None, "matplotlib": None, "tqdm": None})
for code in "import jaxpca.sklearn", "import jaxpca.plot", "jaxpca.fit_stream([], progress=True)":
    try:
        exec(code)
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert re.findall(r"jaxpca\[(\w+)\]", output) == ["sklearn", "plot", "progress"]
