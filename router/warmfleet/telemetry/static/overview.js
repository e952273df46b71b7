// The panels about the whole fleet.

import { renderTimeChart } from "./charts.js";
import { html } from "./dom.js";
import {
  renderBreakdown, renderHeading, renderPlaceholder, renderStackedBar, renderStat, renderStats, renderTerm,
} from "./elements.js";
import {
  formatCount, formatDuration, formatNames, formatPercent, formatRange, formatTime, formatWholePercent, pluralize, sumBy,
} from "./format.js";

const MIN_CHART_SECONDS = 60;
const NEGLIGIBLE_SHARE = 0.0005;

export const MISS_CAUSES = {
  evicted: "Evicted",
  warm_elsewhere: "Cached on another replica",
  other_scope: "Cached in another scope",
  prefix_changed: "Prefix changed early",
  replica_gone: "Replica down or removed",
  prediction_wrong: "Mispredicted",
  no_checkpoint: "No checkpoint",
  new_text: "New text",
};

const FAILURE_CAUSES = {
  engine_error: "A replica failed, and no retry succeeded",
  unavailable: "No replica was up, or a flooding tenant's request timed out",
  throttled: "A tenant's rate limit, or a full queue",
  unauthorized: "A missing or wrong API key",
  client_error: "An invalid request, or an unknown model or path",
  revoked: "The tenant's instructions changed during the request",
};

const formatWindow = (state) => formatRange(state, state.view.window_seconds);

// A response that fails after its headers were sent has status 200.
export const formatOutcome = ({ outcome, status }) => {
  const prefix = status === 200 && outcome !== "ok" ? "mid-response" : status || "";
  return `${prefix} ${outcome.replace("_", " ")}`.trim();
};

export function renderSummary(state) {
  const { view } = state;
  const replicas = view.pools.flatMap((pool) => pool.replicas);
  const serving = replicas.filter((replica) => replica.state === "serving");
  const degraded = [...Map.groupBy(serving, (replica) => replica.health)]
    .filter(([health]) => health !== "healthy")
    .map(([health, group]) => `${group.length} ${health}`);
  return [
    view.routers > 1 && `${pluralize(view.routers, "router")} · `,
    `${serving.length} of ${pluralize(replicas.length + view.unreachable.length, "replica")} serving`,
    `${degraded.length ? ` (${degraded.join(", ")})` : ""} · ${pluralize(view.requests, "request")} in the ${formatWindow(state)}`,
    view.failed > 0 && [" · ", html("b", { class: "error" }, `${formatCount(view.failed)} failed`)],
  ];
}

export const renderProblems = ({ view }) =>
  Object.entries(view.problems).map(([problem, subjects]) =>
    html("p", { "data-key": problem }, html("b", { title: subjects.join(", ") }, formatNames(subjects)), problem));

// `colors` maps a field of `view.points` to a color class.
function renderTrend({ points }, colors, minAxisMaximum, format) {
  const times = points.map((point) => point.at);
  const series = Object.entries(colors).map(([field, color]) =>
    ({ label: field, color, isFilled: true, values: points.map((point) => point[field]) }));
  const end = times.at(-1) ?? Date.now() / 1000;
  const range = [Math.min(times[0] ?? end, end - MIN_CHART_SECONDS), end];
  return renderTimeChart({ times, range, series, minAxisMaximum, format });
}

export function renderSlo(state) {
  const { view } = state;
  const results = view.slo_results;
  const total = sumBy(Object.values(results), Number);
  const formatShare = (count) => formatPercent(total ? count / total : null);
  const slo = view.pools.length === 1 && view.pools[0].slo;
  const limits = slo ? `TTFT ${formatDuration(slo.ttft_seconds)}, TPOT ${formatDuration(slo.tpot_seconds)} by default · ` : "";
  return [
    renderHeading(renderTerm("SLO attainment"), limits + formatWindow(state)),
    renderStats(
      renderStat(formatShare(results.met), `of ${pluralize(total, "request")} met it`, "serving"),
      renderStat(formatShare(results.ttft), ["over ", renderTerm("TTFT")]),
      renderStat(formatShare(results.tpot), ["over ", renderTerm("TPOT")]),
      results.duration > 0 && renderStat(formatShare(results.duration), ["late, ", renderTerm("unstreamed")]),
      renderStat(formatShare(results.failed), renderTerm("slo_failed", "failed"))),
    renderTrend(view, { slo_attainment: "serving" }, 1, formatWholePercent),
  ];
}

export function renderErrors(state) {
  const { view } = state;
  return [
    renderHeading("Errors by cause", formatWindow(state)),
    renderStats(
      renderStat(formatPercent(view.requests ? view.failed / view.requests : null), "of requests failed"),
      renderStat(formatCount(view.aborted), "aborted by the client")),
    view.failures.length
      ? renderBreakdown(view.failures.map((failure) => ({
        color: `${failure.outcome} status-${failure.status}`,
        label: formatOutcome(failure),
        note: FAILURE_CAUSES[failure.outcome],
        value: formatCount(failure.count),
      })))
      : renderPlaceholder("No errors."),
  ];
}

export const renderHitRate = (state) => [
  renderHeading(renderTerm("Hit rate", "Prefix cache hit rate"), formatWindow(state)),
  renderStats(
    renderStat(formatPercent(state.view.hit_rate), "of prompt tokens cached", "cached"),
    renderStat(formatWholePercent(state.view.share_with_hit), "of requests had any hit")),
  renderTrend(state.view, { hit_rate: "cached" }, 1, formatWholePercent),
];

export const renderTtft = (state) => [
  renderHeading("Time to first token", `streams, ${formatWindow(state)}`),
  renderStats(
    renderStat(formatDuration(state.view.ttft_p50), "median", "primary"),
    renderStat(formatDuration(state.view.ttft_p90), "90th percentile", "secondary")),
  renderTrend(state.view, { ttft_p90: "secondary", ttft_p50: "primary" }, 0.1, formatDuration),
];

export const renderQueue = ({ view, updatedAt }) => [
  renderHeading("Queue", `at ${formatTime(updatedAt)}`),
  renderStats(
    renderStat(formatCount(view.points.at(-1)?.queued), "queued in the router", "primary"),
    renderStat(formatCount(view.points.at(-1)?.in_flight), renderTerm("in flight"), "secondary")),
  renderTrend(view, { in_flight: "secondary", queued: "primary" }, 4, formatCount),
];

function renderEstimates(view) {
  const renderOmitted = (reason) => renderStat(formatPercent(null), `no estimate for more KV ${reason}`);
  if (view.least_loaded || view.was_least_loaded) return renderOmitted("with least-loaded traffic");
  if (view.hit_rate_with_kv === null) return renderOmitted("while requests queue");
  const sizes = Object.keys(view.hit_rate_with_kv).map((multiple) => formatCount(multiple * view.kv_tokens));
  return [
    Object.entries(view.hit_rate_with_kv).map(([multiple, rate]) =>
      renderStat(formatPercent(rate), renderTerm("estimate", `est. at ${multiple}× KV`))),
    html("small", {}, `That is ${sizes.join(" or ")} tokens for each replica, on its GPU or in a host tier.`),
  ];
}

export function renderMisses(state) {
  const { view } = state;
  const heading = renderHeading("Cache misses by cause", "share of prompt tokens");
  if (view.misses.new_text === null) return [heading, renderPlaceholder(`No prompts in the ${formatWindow(state)}.`)];
  return [
    heading,
    renderStackedBar(Object.keys(MISS_CAUSES).map((cause) => [cause, view.misses[cause]])),
    renderBreakdown(Object.entries(MISS_CAUSES).map(([cause, label]) => {
      const isNegligible = view.misses[cause] < NEGLIGIBLE_SHARE;
      const note = isNegligible ? null : view.advice[cause];
      return { color: cause, label: renderTerm(cause, label), note, isNegligible, value: formatPercent(view.misses[cause]) };
    })),
    html("div", { class: "estimates" }, renderStat(formatPercent(view.hit_rate), "measured hit rate"), renderEstimates(view)),
  ];
}
