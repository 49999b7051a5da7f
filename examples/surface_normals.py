"""Surface normals of a point cloud: one small PCA of each point's neighbours, all at once."""

import numpy as np
from scipy.spatial import KDTree

import jaxpca

points = np.random.default_rng(0).normal(size=(50_000, 3)).astype(np.float32)
points /= np.linalg.norm(points, axis=1, keepdims=True)  # a sphere, whose normals are its points

# Up to 16 neighbours within a radius. Missing ones are NaN padding, and the mask leaves them out.
distances, neighbours = KDTree(points).query(points, k=16, distance_upper_bound=0.04)
patches = np.r_[points, np.full((1, 3), np.nan, np.float32)][neighbours]
found = np.isfinite(distances)
models = jaxpca.fit_batch(patches, weights=found, ddof=0)

normals = np.asarray(models.components[:, -1])  # the direction of least variance
errors = np.degrees(np.arcsin(np.linalg.norm(np.cross(normals, points), axis=1).clip(0, 1)))
print(f"{len(points):,} normals from {found.sum(1).min()} to {found.sum(1).max()} neighbours each")
print(f"Median error: {np.median(errors):.2f}°")
