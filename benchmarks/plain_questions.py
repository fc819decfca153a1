"""The plain way to answer a drawn question after a classical fit."""

import numpy as np
from plain import matrix_of, response_of
from scipy import optimize, stats


class PlainFit:
    def __init__(self, job, columns):
        self.job, self.columns = job, columns
        self.X, y = matrix_of(job, columns), response_of(job, columns)
        self.inverse = np.linalg.inv(self.X.T @ self.X)
        self.coef = self.inverse @ (self.X.T @ y)
        self.residuals, self.df = y - self.X @ self.coef, len(y) - len(self.coef)
        self.variance = self.residuals @ self.residuals / self.df

    def _combined(self, L):
        return L @ self.coef, np.sqrt(np.einsum("ij,ij->i", L @ self.inverse, L) * self.variance)

    def slopes(self):
        """The average derivative in x0."""
        gradient = np.eye(len(self.coef))[1:2]
        gradient[0, -1] += self.columns["w"].mean() if "product" in self.job.features else 0
        return self._combined(gradient)

    def means(self):
        """With the numeric columns at their means."""
        grid = {name: np.full(self.job.levels, self.columns[name].mean()) for name in (*self.job.numbers, "w")}
        return self._combined(matrix_of(self.job, grid | {"f0": np.arange(self.job.levels)}))

    def pairwise(self):
        """With Tukey's p-values and margins."""
        width, levels = self.job.width, self.job.levels
        first, second = np.triu_indices(levels, 1)
        effects = np.eye(len(self.coef))[width : width + levels]
        effects[0] = 0
        estimate, se = self._combined(effects[first] - effects[second])
        ranges = stats.studentized_range(levels, self.df)
        return estimate, se, ranges.sf(np.abs(estimate / se) * np.sqrt(2)), ranges.ppf(0.95) / np.sqrt(2) * se

    def anova(self):
        """Sequential sums of squares."""
        gram = self.X.T @ self.X
        squares = (np.linalg.cholesky(gram).T @ self.coef) ** 2
        in_factor = np.arange(self.job.width + 2, self.job.width + self.job.levels)
        return (np.add.reduceat(squares, np.setdiff1d(np.arange(1, len(gram)), in_factor)),)

    def resid(self):
        return (self.residuals,)

    def intervals(self):
        fitted, se = self._combined(self.X)
        margin = stats.t.ppf(0.975, self.df) * np.sqrt(se**2 + self.variance)
        return fitted, fitted - margin, fitted + margin

    def influence(self):
        """Leverage, Cook's distance, and the last coefficient's dfbetas, though all are worked out."""
        pulls = self.X @ self.inverse
        hat = np.einsum("ij,ij->i", pulls, self.X)
        left_out = self.residuals / (1 - hat)
        sigmas = np.sqrt((self.df * self.variance - self.residuals * left_out) / (self.df - 1))
        dfbetas = pulls * (left_out / sigmas)[:, None] / np.sqrt(self.inverse.diagonal())
        return hat, left_out**2 * hat / (len(self.coef) * self.variance), dfbetas[:, -1]


def calibrated(job, standards, readings):
    """x, its error, and the roots of the prediction band: by formula for a line, and else by the secant method."""
    X = np.vander(standards["x0"], 3 if "quadratic" in job.features else 2, increasing=True)
    inverse, df = np.linalg.inv(X.T @ X), len(X) - X.shape[1]
    coef = inverse @ (X.T @ standards["y0"])
    curve, t = np.polynomial.Polynomial(coef), stats.t.ppf(0.975, df)
    sigma2 = np.sum((standards["y0"] - X @ coef) ** 2) / df
    leverage = [np.flipud(inverse).trace(k) for k in range(1 - len(coef), len(coef))]
    variance = sigma2 * (1 + np.polynomial.Polynomial(leverage))
    x = (readings - coef[0]) / coef[1]
    if len(coef) == 2:
        v0, v1, v2 = t**2 * variance.coef
        a, b, c = coef[1] ** 2 - v2, -2 * coef[1] ** 2 * x - v1, (coef[1] * x) ** 2 - v0
        root = np.sqrt(b * b - 4 * a * c)
        return x, np.sqrt(variance(x)) / abs(coef[1]), (-b - root) / (2 * a), (root - b) / (2 * a)
    x = optimize.newton(lambda x: curve(x) - readings, x)
    ends = [optimize.newton(lambda x, s=s: curve(x) - readings + s * np.sqrt(variance(x)), x) for s in (t, -t)]
    return x, np.sqrt(variance(x)) / np.abs(curve.deriv()(x)), *ends
