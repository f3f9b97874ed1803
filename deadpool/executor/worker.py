"""A worker's parts, put together. Each has a `step`; threads call them in production, and a simulation in tests."""

from collections.abc import Callable, Mapping

from deadpool.executor.crew import Crew
from deadpool.executor.heartbeat import Heartbeat
from deadpool.executor.holdings import Holdings
from deadpool.executor.keeper import Keeper
from deadpool.executor.lane import Lane
from deadpool.executor.loop import Loop
from deadpool.executor.setting import Options, Setting
from deadpool.executor.sweeper import Sweeper
from deadpool.executor.watchdog import Watchdog
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store import registry, sessions
from deadpool.store.database import Database

STALLED_AFTER = 10.0


class Worker:
    """Building one registers it and its jobs in the database."""

    def __init__(self, database: Database, specs: Mapping[str, Spec], options: Options) -> None:
        self.setting = setting = Setting(database, specs, options)
        self.threads, self.tasks = Crew(options.threads), Crew(options.tasks)
        self.lanes = {name: Lane(spec, database, self.threads, self.tasks) for name, spec in specs.items()}
        started_at = registry.register(database, specs.values())
        self.holdings = Holdings(setting)
        self.keeper = Keeper(setting, self.holdings)
        self.watchdog = Watchdog(setting, self.holdings, (self.threads, self.tasks), self._show_abandoned)
        self.keeper.on_stop = self.watchdog.bell.set
        self.loop = Loop(setting, self.holdings, self.keeper, self.lanes, started_at)
        self.heartbeat = Heartbeat(setting, started_at, self.problems)
        self.sweeper = Sweeper(setting)
        self._last_good_pass = setting.clock.monotonic()
        self.heartbeat.step()

    def step(self) -> float:
        """One turn of the loop. Returns the seconds until more work is known to be due."""
        wait = self.loop.step()
        self._last_good_pass = self.setting.clock.monotonic()
        return wait

    def probe(self, on_loop: Callable[[Callable[[], Exception | None]], Exception | None]) -> float:
        """See whether an outage has ended. `on_loop` calls a function on the async jobs' event loop."""
        database, outages = self.setting.database, self.holdings.outages

        def commit(is_async: bool) -> Exception | None:
            if is_async and (engine := database.async_sessions):
                return on_loop(lambda: sessions.probe(database, engine))
            return sessions.probe(database, database.sessions)

        held = [spec for spec in self.setting.specs.values() if outages.hold(spec)]
        wait = outages.step(commit)
        if not all(map(outages.hold, held)):
            self.loop.bell.set()
        return min(wait, 0.1) if self.holdings.resume_deferred() else wait

    def hand_back(self) -> None:
        """Return all the rows that have not started."""
        for lane in self.lanes.values():
            self.holdings.hand_back(lane)

    def problems(self) -> list[str]:
        """What is wrong with this worker, a sentence each."""
        setting, found = self.setting, []
        stalled = setting.clock.monotonic() - self._last_good_pass
        if stalled > max(STALLED_AFTER, 5 * setting.poll_seconds):
            found.append(f"the loop has made no good pass for {stalled:.0f} s")
        for attempt in list(self.holdings.abandoned)[:20]:
            found.append(f"{attempt.claims[0].job} {attempt.claims[0].key!r} was abandoned and is still running")
        found += [f"it cannot commit, and starts nothing: {headline(each)}" for each in self.holdings.outages.errors()]
        loop = self.loop
        for what, errors in {
            "planning": loop.planner.errors,
            "reading": loop.errors,
            "claiming from": loop.claimer.errors,
        }.items():
            found += [f"{what} {name} fails: {headline(error)}" for name, error in errors.copy().items()]
        return [f"worker {setting.worker}: {problem}" for problem in found]

    def _show_abandoned(self) -> None:
        self.keeper.look_now()
        self.heartbeat.bell.set()
