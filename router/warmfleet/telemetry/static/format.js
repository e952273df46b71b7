const withNullAsDash = (format) => (value) => ((value ?? null) === null ? "–" : format(value));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const formatCount = withNullAsDash(compact.format);
export const formatInteger = withNullAsDash((count) => count.toLocaleString("en"));
export const formatRate = withNullAsDash((rate) => (rate < 10 ? `${+rate.toFixed(2)}` : compact.format(rate)));
export const formatCost = withNullAsDash((cost) => (cost && cost < 0.1 ? cost.toPrecision(2) : cents.format(cost)));
export const formatPercent = withNullAsDash((ratio) => `${(100 * ratio).toFixed(1)}%`);
export const formatWholePercent = withNullAsDash((ratio) => `${Math.round(100 * ratio)}%`);
export const formatDuration = withNullAsDash((seconds) => {
  if (seconds < 0.01) return `${+(1000 * seconds).toFixed(2)} ms`;
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${formatCount(seconds / 3600)} h`;
});
export const formatMilliseconds = withNullAsDash((milliseconds) => formatDuration(milliseconds / 1000));
export const formatTime = withNullAsDash((unixSeconds) => clock.format(1000 * unixSeconds));

export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);

// Stale data names the time at which its range ended.
export const formatRange = (state, seconds) =>
  (state.isStale ? `${formatDuration(seconds)} to ${formatTime(state.updatedAt)}` : `last ${formatDuration(seconds)}`);

export const formatNames = (names, limit = 3) =>
  names.slice(0, limit).join(", ") + (names.length > limit ? ` and ${names.length - limit} more` : "");
