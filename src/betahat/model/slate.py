"""Some responses that have the same rows, in every group."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import Solution, solve
from betahat.design.coding import Coding
from betahat.design.design import Design
from betahat.kernels.double import Doubles
from betahat.model.absorber import NOTHING, Absorber
from betahat.model.doubts import cautions, in_doubt, nearly_dependent, some_of
from betahat.model.fit_arrays import FitArrays, dwarfed
from betahat.model.group_moments import NOBS, Groups, along_groups, by_group
from betahat.model.group_refining import refine_groups
from betahat.model.model import Model, refined, solve_coded, solved_within
from betahat.model.refining import nearly_exact
from betahat.model.stack import Stack
from betahat.model.summing import refuse_empty, total_squares
from betahat.sources.base import Batch, Source
from betahat.sources.selection import FilteredSource
from betahat.support.arrays import Integers, Mask
from betahat.support.lazy import lazy
from betahat.support.limits import refuse_to_hold
from betahat.support.threads import ordered_map


class Correction(NamedTuple):
    """What a second pass found for one response in some groups."""

    response: int
    #: In rising order; just 0 where there are no groups.
    groups: Integers
    solution: Solution


class _FirstPass(NamedTuple):
    """With the response changing fastest."""

    arrays: FitArrays
    doubtful: Mask
    near: Mask


@dataclass(eq=False)
class Slate:
    #: The positions of its responses among all of them.
    places: Sequence[int]
    design: Design
    #: With the levels that any slate has.
    moments: Moments
    absorber: Absorber = NOTHING
    groups: Groups | None = None
    #: Whether its own rows lack some of those levels.
    lacks_levels: bool = False
    corrections: Sequence[Correction] = ()
    _first: _FirstPass | None = field(default=None, init=False)

    @lazy
    def coding(self) -> Coding:
        return self.absorber.coding(self.design, self.moments)

    @lazy
    def _solution(self) -> Solution:
        coding, moments = self.coding, self.moments
        if not self.groups:
            return solve_coded(coding, moments)
        # Each group's M and whitener, in double-double.
        count, remedy = len(self.groups.keys), "Fit some of the groups at a time, or use fewer columns."
        what = f"The residuals and robust errors of {count:,} groups"
        refuse_to_hold(4 * count * len(coding.numeric) ** 2, what, remedy)
        return solve(coding.system(moments))

    @lazy
    def stack(self) -> Stack:
        solution = self._solution
        if self.corrections:
            solution = replace(solution, rows=solution.rows.map(np.copy), report=solution.report.copy())
            whole = solution if self.groups else some_of(solution, None)
            for response, groups, better in self.corrections:
                columns = np.append(np.arange(solution.terms), solution.terms + response)
                whole.rows[np.ix_(groups, columns, np.minimum(columns, whole.rows.shape[-1] - 1))] = better.rows
                whole.report[:, groups[:, None], columns] = better.report
        return Stack(self.design, self.moments, self.coding, solution, absorber=self.absorber, groups=self.groups)

    def _design_of(self, response: int) -> Design:
        responses = self.design.formula.responses
        return self.design if len(responses) == 1 else self.design.with_responses(responses[response : response + 1])

    def layout_of(self, design: Design) -> Layout:
        return Layout.dense(self.coding.width + 2) if self.absorber else design.layout

    def model(self, group: int, response: int) -> Model:
        """One of its fits, with the same columns."""
        design, moments = self._design_of(response), self.moments
        if self.groups:
            moments = replace(along_groups(moments, lambda half: half[group]), tally=self.groups.tally(group))
        refuse_empty(moments)
        absorber = self.absorber.of_fit(design, group if self.groups else None, response)
        model = solved_within(design, moments.of_response(self.layout_of(design), response), absorber)
        for each in self.corrections:
            if each.response == response and group in each.groups:
                better = some_of(each.solution, each.groups.searchsorted(group))
                return replace(model, solution=replace(better, input_noise=model.solution.input_noise), refined=True)
        return model

    def rows_of(self, group: int, source: Source) -> Source:
        if self.groups is None:
            return source
        return FilteredSource(source, self.groups.by, partial(_is_in, self.groups.keys[[group]], self.groups.by))

    @lazy
    def _nobs(self) -> Integers:
        return self.groups.counted(NOBS) if self.groups else np.array([self.moments.tally.nobs])

    def _record(self, arrays: FitArrays, fits: Any, groups: Any, responses: Integers, solution: Solution) -> Doubles:
        """Also gives the fits' total sums of squares."""
        if self.absorber.overall_squares is None:
            moments = along_groups(self.moments, lambda half: half[groups]) if self.groups else self.moments
            total = total_squares(moments, self.design.formula.intercept, responses - len(self.places)).map(np.ravel)
        else:
            total = Doubles(self.absorber.overall_squares[groups][:, responses].ravel())
        nobs = np.repeat(self._nobs[groups], len(responses))
        knows_sigma, only_identified = self.design.roles.sigma is not None, self.lacks_levels or bool(self.groups)
        arrays.record(fits, solution, total, nobs, knows_sigma=knows_sigma, only_identified=only_identified)
        if arrays.identified is not None:
            arrays.identified[fits] = solution.identified
        return total

    def first_pass(self, threads: int | None) -> _FirstPass:
        if self._first is not None:
            return self._first
        coding, responses, count = self.coding, np.arange(len(self.places)), len(self._nobs) * len(self.places)
        arrays, (doubtful, near) = FitArrays.empty(count, coding.width), np.zeros((2, count), bool)
        arrays.identified = None if self.groups else np.zeros(arrays.coef.shape, bool)
        arrays.absorbed = np.repeat(self.absorber.ranks, len(responses)) if self.absorber else 0
        constant = coding.intercept_first[0] if self.design.formula.intercept and not self.absorber else None

        def record_some(some: slice) -> None:
            fits = slice(some.start * len(responses), some.stop * len(responses))
            if self.groups:
                system = coding.system(along_groups(self.moments, lambda half: half[some]))
                shared = solve(system, responses_only=True)
                suspect = nearly_dependent(shared, lambda: system.gram.hi, constant)
            else:
                shared = self._solution
                suspect = nearly_dependent(
                    some_of(shared, None), lambda: coding.system(self.moments).gram.hi[None], constant
                )
            solution = shared.by_response()
            total = self._record(arrays, fits, some, responses, solution)
            df = arrays.nobs[fits] - arrays.rank[fits]
            if self.absorber:
                doubtful[fits] = (df > 0) & nearly_exact(solution)
            else:
                doubtful[fits] = in_doubt(solution, df, total.hi, lambda: coding.kinship)
            near[fits][:: len(responses)] = suspect

        # Few enough groups at a time that their matrices stay in cache.
        step = max(2**17 // len(coding.numeric) ** 2, 1)
        for _ in ordered_map(record_some, (slice(k, k + step) for k in range(0, len(self._nobs), step)), threads):
            pass
        if self.groups and (doubtful.any() or near.any()):
            sound = np.repeat(~dwarfed(self.moments.tables[0, 0].hi), len(responses))
            doubtful, near = doubtful & sound, near & sound
        self._first = _FirstPass(arrays, doubtful, near)
        return self._first

    def refine(self, source: Source) -> None:
        """Give the fits that are in doubt the second pass that each would get alone."""
        doubtful = self.first_pass(source.threads).doubtful.reshape(-1, len(self.places))
        corrections = []
        for response in np.flatnonzero(doubtful.any(0)).tolist():
            if self.groups:
                # The effects are those of all the groups.
                groups = np.flatnonzero(doubtful[:, response] | bool(self.absorber))
                better, improved = refine_groups(self._stack_of(self.groups, groups, response), source)
                improved &= doubtful[groups, response]
                if improved.any():
                    corrections.append(Correction(response, groups[improved], some_of(better, improved)))
            elif (model := refined(self.model(0, response), source)).refined:
                corrections.append(Correction(response, np.array([0]), some_of(model.solution, None)))
        self.corrections = corrections

    def _stack_of(self, every: Groups, groups: Integers, response: int) -> Stack:
        design = self._design_of(response)
        moments = along_groups(self.moments, lambda half: half[groups])
        moments = moments.of_response(by_group(self.layout_of(design)), response)
        absorber = self.absorber.of_fit(design, None, response)
        coding, some = absorber.coding(design, moments), Groups(every.by, every.keys[groups], every.counts[groups], {})
        return Stack(design, moments, coding, solve(coding.system(moments)), absorber=absorber, groups=some)

    def record(self, arrays: FitArrays, fits: Integers, threads: int | None) -> None:
        """`fits` is groups × responses: the row of each in the arrays."""
        own, _, near = self.first_pass(threads)
        # The copies are the only ones that are kept.
        self._first = None
        arrays.place(fits.ravel(), own)
        for response, groups, better in self.corrections:
            self._record(arrays, fits[groups, response], groups, np.array([response]), better)
        suspects = np.flatnonzero(near) // len(self.places)
        if len(suspects) and not arrays.cautions:
            arrays.cautions = cautions(suspects, lambda group: self.model(group, 0), "group" if self.groups else "fit")


def _is_in(keys: Keys, by: Sequence[str], batch: Batch) -> Mask:
    return keys.codes([batch[name] for name in by]) >= 0
