"""Choose the windows of a feed that are scored now, and those that serve as a context."""

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.live.feed import Feed
from barstore.pipeline.live.recent_windows import Floats32, RecentWindows, exclusions
from barstore.pipeline.windows.decisions import Mask
from barstore.store.base.units import SECOND, Ints
from barstore.store.format.index import bar_mask
from barstore.store.time.clock import day_text


class FeedWindows:
    """The usable windows that end at a feed's `rows`. Call `settle` when they have been read.

    A context also has each instrument's latest earlier window, which the ring holds whole.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed, is_context, window = feed, feed.recipe.is_context, feed.recipe.settings.window
        deadlines = feed.market.days.deadlines(window.at or ())
        recent = self._recent = RecentWindows(feed.ring, feed.rows, window, deadlines)
        rows, ends = recent.rows, recent.ends
        unusable = np.any([*exclusions(recent.reached, window).values()], axis=0) | ~rows.is_wanted
        is_usable = ~unusable[ends] & feed.is_chosen[rows.owner[ends]]
        is_usable &= self._in_universe(rows.owner[ends], rows.times[ends])
        self._ends = ends = ends[is_usable if is_context else is_usable & self._is_due()]
        self.owner, self.times = rows.owner[ends], rows.times[ends]
        self._counts = recent.reached.counts[ends]
        if is_context:
            held = np.flatnonzero(feed.ring.held_at[:, 0])
            self.owner = np.append(self.owner, held)
            self._counts, self.times = (
                np.append(own, earlier)
                for own, earlier in zip(
                    (self._counts, self.times), feed.ring.held_at[held].T, strict=True
                )
            )

    def _is_due(self) -> Mask:
        """Return whether each decision is to be scored in this update.

        A bar before an --at time is the decision only if no later one can come by that time.
        """
        recent, market, rows = self._recent, self._feed.market, self._recent.rows
        is_new = rows.is_new[ends := recent.ends]
        if recent.deadlines is None:
            return is_new
        step = round((self._feed.recipe.bar_seconds or 0) * SECOND) or 1
        is_over = (rows.times[ends] + step > recent.deadlines) | recent.is_settled[ends]
        is_over |= recent.deadlines < market.open_from
        is_unscored = recent.reached.counts[ends] > self._feed.ring.reported[rows.owner[ends]]
        return np.asarray(is_over & (is_new | is_unscored))

    def _in_universe(self, owner: Ints, times: Ints) -> Mask:
        universe, ids = self._feed.tables.universe, self._feed.universe_ids
        if not universe or ids is None:
            return np.ones(len(owner), np.bool_)
        return universe.holds(ids[owner], self.days(times))

    def days(self, times: Ints) -> Ints:
        """Return the trading day of each bar time."""
        days = self._feed.market.days
        return days.of_local(days.clock.local(times))

    def gather(self, chosen: Ints) -> tuple[Floats32, Mask | None]:
        """Return the windows at these positions in `owner`, and their mask if they are padded."""
        window, is_recent = self._feed.recipe.settings.window, chosen < len(self._ends)
        if is_recent.all():
            windows = self._recent.gather(self._ends[chosen])
        else:
            windows = self._feed.ring.held[self.owner[chosen]]
            windows[is_recent] = self._recent.gather(self._ends[chosen[is_recent]])
        lengths = np.minimum(self._counts[chosen], window.lookback)
        return windows, bar_mask(lengths, window.lookback) if window.padded else None

    def settle(self) -> None:
        """Move the feed's settled rows into its ring."""
        ring, count = self._feed.ring, len(self._ends)
        np.maximum.at(ring.reported, self.owner[:count], self._counts[:count])
        if self._feed.recipe.is_context:
            settled = np.flatnonzero(self._recent.is_settled[self._ends])
            lasts = settled[np.flatnonzero(np.diff(self.owner[settled], append=-1))]
            ring.held[self.owner[lasts]] = self._recent.gather(self._ends[lasts])
            ring.held_at[self.owner[lasts]] = np.column_stack([self._counts, self.times])[lasts]
        self._recent.settle()
        self._feed.rows = self._recent.unsettled

    def waiting(self) -> dict[str, str]:
        """Return the instruments whose newest bar has no usable window, each with the reason."""
        feed, window, newest = self._feed, self._feed.recipe.settings.window, self._recent.newest()
        noun, applies = "decision bar" if window.window_of else "bar", exclusions(newest, window)
        owners, today = np.arange(len(feed.instruments)), int(feed.market.days.calendar[-1])
        applies["outside"] = ~self._in_universe(owners, np.full(len(owners), feed.market.now))
        last_times, reasons = np.full(len(owners), feed.market.now), dict[str, str]()
        last_times[feed.rows.owner] = feed.rows.times
        applies["behind"] = (last_days := self.days(last_times)) < today
        for n in np.flatnonzero(np.any([*applies.values()], axis=0) & feed.is_chosen).tolist():
            if applies["outside"][n]:
                reason = f"it is not in the universe on {day_text(today)}"
            elif applies["short_history"][n]:
                needed = counted(window.fewest_bars, noun)
                reason = f"it has {newest.counts[n]:,} of the {needed} that a window needs"
            elif applies["missing_cell"][n]:
                reason = (
                    f"its window lacks a value of {(window.features or ())[newest.lacking[n] - 1]}"
                )
            elif applies["long_gap"][n]:
                reason = "its window has a gap longer than --max-gap"
            else:
                reason = f"it has had no bar since {day_text(last_days[n])}"
            reasons[feed.instruments[n]] = reason
        return reasons
