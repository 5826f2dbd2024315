"""The drift controller: observations in, a decision out. It has no clock and does no I/O."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal

from ticktrim.bundle.manifest import HEADROOM, Manifest, Rung
from ticktrim.control.ladder import is_faster, usable_rungs, with_clipped_tails
from ticktrim.control.observation import MAX_LAG_US, MAX_LOAD, MIN_TICKS, QUIET_SHARE, Observation, typical
from ticktrim.units import format_us

OF_LAST = 5  # observations that the controller looks back on
SUSTAINED = 4  # of those, how many make a breach
# A host's own p99 wanders by a tenth or two for seconds on end, so a slight breach has to last longer.
SLIGHT = 1.25  # times the budget
SLIGHT_OF_LAST = 30
SLIGHT_SUSTAINED = 27
TRIAL = 3  # observations by which a swap is judged
NOISE = 1.1  # p99s closer than this count as alike
HELPED = 0.75  # a step that ends over the limits must at least cut the pressure to this share
CLIMB_WAIT_S = 10.0  # after a step down, before a slower model is tried
RETRY_WAIT_S = 60.0  # after a step that did not help
REPRUNE_WAIT_S = 30.0  # between re-prunes
RELAPSE_S = 600.0  # a wait doubles if its cause returns this soon after it ended
LONGEST_WAIT_S = 1800.0
USUAL_OBSERVATIONS = 300  # of the chosen model in calm times, from which its usual p99 is taken

# Elasticity is how latency here follows a model's measured cost: 1 in proportion, 0 not at all. Waiting for a shared
# core does not shrink with the model, so the first guess is cautious. Each swap then measures it.
FIRST_ELASTICITY = 0.5
LEAST_ELASTICITY = 0.2

Action = Literal["step", "undo", "climb", "adopt", "reprune", "floor"]


@dataclass(frozen=True)
class Decision:
    """What the controller wants done, and the observations that it rests on."""

    action: Action
    previous: Rung
    rung: Rung  # the model to serve from now on
    reason: str
    evidence: tuple[Observation, ...]


@dataclass
class _Backoff:
    """A wait that doubles each time its cause comes back soon."""

    first_s: float
    until_s: float = -math.inf
    _wait_s: float = field(default=0.0, init=False)

    def start(self, now_s: float) -> None:
        again = now_s - self.until_s < RELAPSE_S
        self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S) if again else self.first_s
        self.until_s = now_s + self._wait_s


@dataclass(frozen=True)
class _Trial:
    """A swap that is undone unless the next observations bear it out."""

    previous: Rung
    before: Observation


class Controller:
    """Moves between the bundle's chosen model and faster ones, all of them above the fidelity floor."""

    def __init__(self, manifest: Manifest, budget_us: float, *, moves: bool, reprunes: bool) -> None:
        manifest = with_clipped_tails(manifest)
        self.current = manifest.model
        self.ladder = usable_rungs(manifest)
        self.stuck: Literal["floor_reached", "swap_did_not_help"] | None = None
        self.repruning = False  # from a decision to re-prune until `reprune_ended`
        self.budget_us = budget_us
        self._manifest = manifest
        self._moves = moves
        self._reprunes = reprunes
        self._recent: deque[Observation] = deque(maxlen=OF_LAST)
        self._breached: deque[bool] = deque(maxlen=SLIGHT_OF_LAST)
        self._usual_us: deque[float] = deque(maxlen=USUAL_OBSERVATIONS)  # the chosen model's p99 while all was well
        self._trial: _Trial | None = None
        self._last_climb: Observation | None = None  # what it was based on
        self._failed_climb: Observation | None = None
        self._elasticity = FIRST_ELASTICITY
        self._climb = _Backoff(CLIMB_WAIT_S)
        self._retry = _Backoff(RETRY_WAIT_S)
        self._reprune = _Backoff(REPRUNE_WAIT_S)

    @property
    def over_budget(self) -> bool:
        return sum(seen.p99_us > self.budget_us for seen in self._recent) >= SUSTAINED

    @property
    def overloaded(self) -> bool:
        return sum(seen.overload > 1 for seen in self._recent) >= SUSTAINED

    @property
    def on_trial(self) -> bool:
        """Whether the last swap may yet be undone."""
        return self._trial is not None

    def observe(self, seen: Observation) -> Decision | None:
        if seen.ticks < max(MIN_TICKS, QUIET_SHARE * self._manifest.rate_hz * seen.seconds):
            self._forget()
            self.stuck = None
            return None
        self._recent.append(seen)
        self._breached.append(self._pressure(seen) > 1)
        if not self._moves:
            return None
        if self._trial:
            return self._judge(self._trial) if len(self._recent) >= TRIAL else None
        breaches = [each for each in self._recent if self._pressure(each) > 1]
        if len(breaches) >= SUSTAINED and seen in breaches:
            return self._step(typical(breaches)) if self._is_serious(typical(breaches)) else None
        if len(self._recent) < OF_LAST or len(breaches) > OF_LAST - SUSTAINED:
            return None
        self.stuck = None
        if self.current is self._manifest.model:
            self._usual_us.append(seen.p99_us)
            return None
        return self._climb_back(typical(self._recent)) or self._ask_to_reprune(typical(self._recent))

    def slowdown(self, evidence: Sequence[Observation]) -> float:
        """How much slower than measured a model would run here, at the size that just fits the aim."""
        seen = typical(evidence)
        # An overloaded loop needs a model that is cheaper by the overload, whatever its p99 is.
        pressure = self._pressure(seen) if seen.overload > 1 else seen.p99_us / self.budget_us
        room = HEADROOM / pressure
        # Time spent waiting for the core makes a small model look slower than a larger one would be.
        growth = room ** (1 / self._elasticity) if room > 1 else room
        if self._pressure(seen) <= 1:  # a smaller model than one that holds the budget would only lose to it
            growth = max(growth, 1)
        fitting_us = min(self.current.latency.p99_us * growth, self._manifest.model.latency.p99_us)
        return HEADROOM * self.budget_us / fitting_us

    def rejection_reason(
        self, rival: Rung, rung: Rung, fidelity: float, rival_fidelity: float, margin: float = 0.0
    ) -> str | None:
        """Why a re-pruned model must not replace `rival`, given both fidelities on unseen live windows.

        A lead of up to `margin` could be chance.
        """
        if not fidelity >= self._manifest.min_fidelity:
            return f"live fidelity {fidelity:.4f} is under the floor of {self._manifest.min_fidelity}"
        if self.current != rival or self._trial or not self._recent:
            return "conditions changed while it was being made"
        if rung.version in {each.version for each in (rival, *self.ladder)}:
            return "it is a model that the loop has already"
        if self.over_budget or self.overloaded:
            return None if is_faster(rung, rival) else "it is no faster than the model that is over budget"
        if not fidelity > rival_fidelity + margin:
            return f"live fidelity {fidelity:.4f} is no better than the {rival_fidelity:.4f} ± {margin:.4f} in service"
        return None

    def reprune_ended(self) -> None:
        """The re-prune that was asked for has finished, failed or been dropped."""
        self.repruning = False

    def adopt(self, rung: Rung, reason: str) -> Decision:
        return self._move("adopt", rung, typical(self._recent), reason)

    def withdraw(self, fidelity: float) -> Decision | None:
        """A re-pruned model is in no report: its only warrant is its live fidelity, and that has lapsed."""
        if self.current in self.ladder or not self._recent:
            return None
        faster = [rung for rung in self.ladder if is_faster(rung, self.current)]
        rung = faster[0] if faster else self.ladder[-1]
        return self._move("undo", rung, None, f"live fidelity {fidelity:.4f} fell under the floor")

    def give_up(self, decision: Decision) -> None:
        """The swap could not be made. Nothing is tried for a while."""
        self.current = decision.previous
        self._trial = None
        for backoff in (self._retry, self._climb):
            backoff.start(decision.evidence[-1].at_s)

    def _pressure(self, seen: Observation) -> float:
        """p99 as a share of the budget, or the overload if that is higher. Over 1 is a breach."""
        return max(seen.p99_us / self.budget_us, seen.overload)

    def _is_serious(self, breach: Observation) -> bool:
        is_slight = breach.overload <= 1 and breach.p99_us <= SLIGHT * self.budget_us
        return not is_slight or self.stuck is not None or sum(self._breached) >= SLIGHT_SUSTAINED

    def _predict(self, rung: Rung, seen: Observation) -> float:
        """The pressure if `rung` served instead."""
        p99_us = seen.p99_us * (rung.latency.p99_us / self.current.latency.p99_us) ** self._elasticity
        lag_us = seen.lag_us if seen.lag_us > MAX_LAG_US else 0.0  # its usual level is the timer's grain
        return self._pressure(replace(seen, p99_us=p99_us, load=self._load(rung, seen), lag_us=lag_us))

    def _load(self, rung: Rung, seen: Observation) -> float:
        """Only the engine's share of the load changes with the model. The transport's stays."""
        extra_us = rung.latency.work_us - self.current.latency.work_us
        return seen.load + seen.rate_hz * extra_us * 1e-6

    def _step(self, seen: Observation) -> Decision | None:
        if seen.at_s < self._retry.until_s:
            self.stuck = "swap_did_not_help"
            return None
        faster = [rung for rung in self.ladder if is_faster(rung, self.current)]
        if faster:
            rung = next((rung for rung in faster if self._predict(rung, seen) <= HEADROOM), faster[-1])
            if seen.at_s >= self._climb.until_s:
                self._climb.start(seen.at_s)
            if self.current is self._manifest.model and self._pressure(seen) < NOISE:
                self._failed_climb = self._last_climb  # it hovers at the limit, and its trial passed by luck
            return self._move("step", rung, seen, self._describe(seen))
        if self.stuck == "floor_reached":
            return self._ask_to_reprune(seen)
        self.stuck = "floor_reached"
        return self._stay("floor", f"{self._describe(seen)}, and no faster rung is above the fidelity floor")

    def _judge(self, trial: _Trial) -> Decision | None:
        self._trial = None
        seen = typical(self._recent)
        previous = trial.previous
        before = self._pressure(trial.before)
        after = self._pressure(seen)
        cost_change = math.log(self.current.latency.p99_us / previous.latency.p99_us)
        if abs(cost_change) > math.log(NOISE):
            p99_change = math.log(seen.p99_us / trial.before.p99_us)
            self._elasticity = min(max(p99_change / cost_change, LEAST_ELASTICITY), 1.0)
        if before <= 1:  # it was a climb or an adoption, which must only keep the budget
            if after <= 1:
                return None
            self._climb.start(seen.at_s)
            self._failed_climb = trial.before
            return self._move("undo", previous, None, f"{self._describe(seen)} since the last swap")
        # A saturated loop stays so until its queue has drained: there, help shows as more ticks answered.
        drains = trial.before.load > MAX_LOAD and seen.rate_hz > NOISE * trial.before.rate_hz
        if after > max(1, HELPED * before) and not drains:
            if is_faster(self.ladder[-1], self.current):  # one more try, judged against the same start
                decision = self._move("step", self.ladder[-1], None, self._describe(seen))
                self._trial = trial
                return decision
            self._retry.start(seen.at_s)
            self.stuck = "swap_did_not_help"
            return self._move("undo", previous, None, f"a faster model did not help: {self._describe(seen)}")
        self.stuck = None
        return self._step(seen) if after > 1 else None

    def _climb_back(self, seen: Observation) -> Decision | None:
        if seen.at_s < self._climb.until_s:
            return None
        chosen = self._manifest.model
        if self._as_usual(seen):
            self._last_climb = seen
            return self._move("climb", chosen, seen, f"p99 {format_us(seen.p99_us)} is back to its usual")
        # A re-prune aims at the same room as the rungs in between, and would only be overtaken.
        for rung in [chosen] if self.repruning else self.ladder:
            better = rung is chosen or rung.fidelity > self.current.fidelity
            if better and (predicted := self._predict(rung, seen)) <= HEADROOM:
                reason = f"p99 {format_us(seen.p99_us)} leaves room: expecting {predicted:.0%} of the limit"
                return self._move("climb", rung, seen, reason)
        return None

    def _as_usual(self, seen: Observation) -> bool:
        """Whether this model runs as it would have before the breach, when the chosen one held the budget.

        The chosen model was sized to sit at the aim, so a prediction alone might never let it back.
        """
        failed = self._failed_climb
        if failed and seen.at_s < failed.at_s + LONGEST_WAIT_S and seen.p99_us > failed.p99_us / NOISE:
            return False  # this was not room enough the last time
        if self._load(self._manifest.model, seen) > MAX_LOAD:
            return False
        usual_us = min(median(self._usual_us or [math.inf]), self.budget_us / NOISE)
        # Serving made the chosen model slower than it was measured, either by a factor or by a fixed time.
        measured_us = self.current.latency.p99_us
        chosen_us = self._manifest.model.latency.p99_us
        by_factor_us = measured_us * usual_us / chosen_us
        by_fixed_time_us = measured_us + usual_us - chosen_us
        return seen.p99_us <= NOISE * max(by_factor_us, by_fixed_time_us)

    def _ask_to_reprune(self, seen: Observation) -> Decision | None:
        if not self._reprunes or self.repruning or seen.at_s < self._reprune.until_s:
            return None
        if self.current not in self.ladder and not self.stuck:
            return None  # it is a re-pruned model already, and it holds
        self.repruning = True
        self._reprune.start(seen.at_s)
        return self._stay("reprune", f"with measured costs scaled by {self.slowdown(self._recent):.2f}")

    def _move(self, action: Action, rung: Rung, before: Observation | None, reason: str) -> Decision:
        """With `before`, the move is on trial and may be undone."""
        decision = Decision(action, self.current, rung, reason, tuple(self._recent))
        self._trial = _Trial(self.current, before) if before else None
        self.current = rung
        self._forget()
        return decision

    def _forget(self) -> None:
        self._recent.clear()
        self._breached.clear()

    def _stay(self, action: Action, reason: str) -> Decision:
        return Decision(action, self.current, self.current, reason, tuple(self._recent))

    def _describe(self, seen: Observation) -> str:
        if seen.p99_us / self.budget_us >= seen.overload:
            return f"p99 {format_us(seen.p99_us)} is over the budget of {format_us(self.budget_us)}"
        return f"the loop is overloaded (load {seen.load:.0%}, lag {format_us(seen.lag_us)})"
