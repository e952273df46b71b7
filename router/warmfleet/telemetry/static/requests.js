// The lists of slow and failed requests, and the explanation of one request.

import { html } from "./dom.js";
import {
  defineColumn, includeIfAny, renderBreakdown, renderChoice, renderDetailLink, renderHeading, renderPlaceholder,
  renderStackedBar, renderStat, renderStats, renderTable, renderTerm,
} from "./elements.js";
import {
  formatDuration, formatInteger, formatMilliseconds, formatRange, formatTime, formatWholePercent, pluralize,
} from "./format.js";
import { MISS_CAUSES, formatOutcome } from "./overview.js";

const LISTS = { ttft: "Slowest TTFT", duration: "Longest", failed: "Failed" };

const HOLD_REASONS = {
  no_replica: "no replica could take it",
  cache_protection: "its prompt would have evicted live conversations on every replica",
  replica_saturated: "its best replica was busy with other prefills",
  kv_capacity: "its best replica had no free KV cache for it",
  slo_protection: "its prefill would have made running requests violate their SLO",
};

const PICK_REASONS = {
  warm: "It had the longest cached prefix.",
  cold: "No replica had much of the prompt cached.",
  load: "Another replica had more of the prompt cached, but a higher cost.",
  overdue: "The request could not be held any longer.",
  split: "A prefill replica computed the prompt, and this replica pulled its KV.",
  "least-loaded": "Scheduling was least-loaded, which scores no replica.",
};

const SLO_RESULTS = { met: "met", ttft: "violated: TTFT", tpot: "violated: TPOT", duration: "violated: duration", failed: "violated: failed" };

const formatArrival = (time) => formatTime(Date.parse(time) / 1000);
const renderOutcome = (request) => html("span", { class: request.outcome === "ok" ? "" : "error" }, formatOutcome(request));

export function renderRequestList(state) {
  const { list, range } = state.options;
  const heading = renderHeading("Requests", formatRange(state, +range), renderChoice(state, "list", LISTS));
  const rows = state.requests[list].map((request) => ({ ...request, key: `${request.request_id} ${request.time}` }));
  if (!rows.length) {
    const noun = { ttft: "streams", duration: "requests", failed: "failed requests" }[list];
    return [heading, renderPlaceholder(`No ${noun} in the ${formatRange(state, +range)}.`)];
  }
  return [heading, renderTable([
    defineColumn("Request", "request_id", (id, { time }) => renderDetailLink("request", id, { time }), "name"),
    list === "failed"
      ? defineColumn("Outcome", "outcome", (_, request) => renderOutcome(request), "")
      : [defineColumn("TTFT", "ttft_ms", formatMilliseconds), defineColumn("Queued", "queue_wait_ms", formatMilliseconds)],
    defineColumn("Duration", "duration_ms", formatMilliseconds),
    defineColumn("Arrived", "time", formatArrival),
    defineColumn("Tenant", "tenant", (name) => name || "–", ""),
    defineColumn("Replica", "replica", (name) => name ?? "–", ""),
  ].flat(), rows, { state, option: `${list}Order`, defaultOrder: { ttft: "-ttft_ms", duration: "-duration_ms", failed: "-time" }[list] })];
}

function describeQueue({ queue_length, hold_reason, attempts }, milliseconds) {
  const reason = HOLD_REASONS[hold_reason] ?? hold_reason;
  return [
    attempts > 1 && `Includes ${pluralize(attempts - 1, "failed attempt")}.`,
    reason && `Last held because ${reason}.`,
    !reason && attempts <= 1 && (milliseconds > 5 ? "Every replica was busy, or it was not yet this request's turn." : "Not held."),
    queue_length > 0 && `It arrived behind ${pluralize(queue_length, "queued request")}.`,
  ].filter(Boolean).join(" ");
}

function describePrefill({ prompt_tokens, cached_tokens, predicted_cached_tokens, candidates, replica }) {
  const picked = candidates.find((candidate) => candidate.replica === replica);
  const uncached = prompt_tokens - (cached_tokens ?? predicted_cached_tokens);
  return [
    prompt_tokens && `${formatInteger(uncached)} of ${formatInteger(prompt_tokens)} prompt tokens were not cached.`,
    picked?.offloaded_tokens && `${formatInteger(picked.offloaded_tokens)} were to be `
      + `${picked.pull_source ? `pulled from ${picked.pull_source}` : "loaded from a lower tier"}, in ${formatDuration(picked.transfer_seconds)}.`,
    picked && `Predicted: ${formatDuration(picked.backlog_seconds)} behind other prefills, then ${formatDuration(picked.prefill_seconds)} for its own.`,
  ].filter(Boolean).join(" ");
}

// Returns the phases that the request reached. The last of them lasts until the request ended.
function listPhases(request) {
  const { preprocess_ms, queue_wait_ms, ttft_ms, duration_ms, output_tokens, tpot_ms } = request;
  const phases = [
    {
      start: 0, color: "new_text", label: "Preprocessing",
      describe: () => (request.answered_by ? "Served from the response cache." : "Reading the body, response cache lookups and tokenization."),
    },
    { start: preprocess_ms, color: "warming", label: "Router queue", describe: (duration) => describeQueue(request, duration) },
    {
      start: queue_wait_ms, color: "cached", describe: () => describePrefill(request),
      label: request.streamed ? "Engine queue and prefill" : "Engine queue, prefill and decode",
    },
    {
      start: ttft_ms, color: "secondary", label: "Decode",
      describe: () => tpot_ms && `${formatInteger(output_tokens)} output tokens, at ${formatMilliseconds(tpot_ms)} each.`,
    },
  ].filter(({ start }) => start !== undefined);
  return phases.map((phase, index) => {
    const duration = (phases[index + 1]?.start ?? duration_ms) - phase.start;
    return { ...phase, share: duration / (duration_ms || 1), value: formatMilliseconds(duration), note: phase.describe(duration) };
  });
}

// JSON has no infinity, so an infinite cost is null.
const formatCostTerm = (seconds) => (seconds === null ? "∞" : seconds?.toFixed(2).replace(/^-?0\.00$/, "0") ?? "–");

function renderCandidates(state, { candidates, replica, reason }) {
  const terms = [...new Set(candidates.flatMap((candidate) => Object.keys(candidate.cost_terms)))];
  const shownTerms = terms.filter((term) => candidates.some(({ cost_terms }) => !["0", "–"].includes(formatCostTerm(cost_terms[term]))));
  const rows = candidates.map((candidate) => ({
    ...candidate, ...candidate.cost_terms, key: candidate.replica, className: candidate.replica === replica ? "picked" : "",
  }));
  const formatTotal = (cost, { cost_terms }) => (Object.keys(cost_terms).length < terms.length ? "≥ " : "") + formatCostTerm(cost);
  return html("div", { "data-key": "candidates" },
    html("h3", {}, "Why ", renderDetailLink("replica", replica)),
    html("p", { class: "note" }, PICK_REASONS[reason] ?? reason, rows.length > 0 && " The columns after Cost are its terms, without those that are always 0."),
    rows.length > 0 && renderTable([
      defineColumn("Candidate", "replica", (name) => renderDetailLink("replica", name), "name"),
      defineColumn("Cached", "cached_tokens", formatInteger),
      ...includeIfAny(rows, "offloaded_tokens", defineColumn("Not on GPU", "offloaded_tokens", formatInteger)),
      defineColumn("Backlog", "backlog_seconds", formatDuration),
      defineColumn("Prefill", "prefill_seconds", formatDuration),
      defineColumn("Cost", "cost", formatTotal, "number total"),
      ...shownTerms.map((term) => defineColumn(term, term, formatCostTerm)),
    ], rows, { state, option: "candidateOrder", defaultOrder: "cost" }));
}

function renderRequestMisses({ missed_tokens = {} }) {
  const misses = Object.entries(missed_tokens).filter(([, tokens]) => tokens);
  return misses.length > 0 && html("div", { "data-key": "misses" },
    html("h3", {}, "Uncached tokens by cause"),
    renderBreakdown(misses.map(([cause, tokens]) =>
      ({ color: cause, label: renderTerm(cause, MISS_CAUSES[cause] ?? cause), value: formatInteger(tokens) }))));
}

export function renderRequest(state, id, request) {
  const title = [html("small", {}, "request "), id];
  if (!request || request.error) return [renderHeading(title), renderPlaceholder(request?.error ?? "Loading…")];
  const { slo, slo_result, prompt_tokens, cached_tokens } = request;
  const phases = listPhases(request);
  return [
    renderHeading(title, `arrived at ${formatArrival(request.time)}`),
    html("p", { class: "note" }, renderOutcome(request),
      [request.path ?? request.route, request.model].filter(Boolean).map((text) => ` · ${text}`),
      request.tenant ? [" · tenant ", renderDetailLink("tenant", request.tenant)] : null,
      slo_result && [" · ", html("span", { class: slo_result === "met" ? "" : "error" }, `SLO ${SLO_RESULTS[slo_result] ?? slo_result}`)]),
    renderStats(
      renderStat(formatMilliseconds(request.ttft_ms), [renderTerm("TTFT"), slo && `, limit ${formatDuration(slo.ttft_seconds)}`]),
      renderStat(formatMilliseconds(request.tpot_ms), [renderTerm("TPOT"), slo && `, limit ${formatDuration(slo.tpot_seconds)}`]),
      renderStat(formatMilliseconds(request.duration_ms), "in total"),
      renderStat(formatWholePercent(cached_tokens === undefined ? null : cached_tokens / prompt_tokens), "cached")),
    html("div", { id: "phases", "data-key": "phases" },
      html("h3", {}, "Where the time went"),
      renderStackedBar(phases.map(({ color, share }) => [color, share])),
      renderBreakdown(phases)),
    request.replica && renderCandidates(state, request),
    renderRequestMisses(request),
  ];
}
