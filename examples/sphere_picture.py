"""Draw the path of an ascent on the sphere, over the objective's contours, into sphere.png."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxpca

x = np.random.default_rng(0).normal(size=(2000, 3)) * np.sqrt([3, 2, 0.5])
axes = np.asarray(jaxpca.fit(x).components)
path = [np.array([0.04, 0.12, 1.0]) @ axes]
for _ in range(40):
    path.append(jaxpca.ascent_step(path[-1], x, 0.5))
path = np.array(path) / np.linalg.norm(path, axis=1, keepdims=True)

# The half of the sphere that faces a viewer between the three components.
screen = (
    np.array([[-1, 1, 0] / np.sqrt(2), [-1, -1, 2] / np.sqrt(6), [1, 1, 1] / np.sqrt(3)]) @ axes
)
tilt, turn = np.meshgrid(np.linspace(0, np.pi / 2, 60), np.linspace(0, 2 * np.pi, 240))
seen = np.stack([np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)], -1)
variance = jax.vmap(jaxpca.projection_variance, (0, None))(seen.reshape(-1, 3) @ screen, x)

figure, ax = plt.subplots(figsize=(6.4, 5), layout="constrained")
filled = ax.contourf(seen[..., 0], seen[..., 1], variance.reshape(tilt.shape), 14, cmap="YlGnBu_r")
figure.colorbar(filled, label="Projected variance f(u)", shrink=0.8)
ax.plot(*(path @ screen.T).T[:2], ".-", color="crimson")
names = {"v₁, the maximum": (0, -22), "v₂, a saddle": (0, -22), "v₃, the minimum": (0, 14)}
for (name, offset), point in zip(names.items(), (axes @ screen.T)[:, :2], strict=True):
    ax.plot(*point, "o", color="white", markeredgecolor="black")
    box = {"boxstyle": "round", "color": "white", "alpha": 0.85}
    ax.annotate(name, point, offset, textcoords="offset points", ha="center", bbox=box)
ax.set_aspect("equal")
ax.set_axis_off()
figure.savefig("sphere.png", dpi=90)
print("Wrote sphere.png")
