// Polls the router, handles input, and renders `state`. The URL's fragment names the open detail view.

import { html, patchChildren } from "./dom.js";
import { getDetailUrl } from "./elements.js";
import { formatDuration, formatTime } from "./format.js";
import { renderHistory } from "./history.js";
import {
  renderErrors, renderHitRate, renderMisses, renderProblems, renderQueue, renderSlo, renderSummary, renderTtft,
} from "./overview.js";
import { renderRequest, renderRequestList } from "./requests.js";
import { renderLayers, renderPools, renderTenants } from "./tables.js";

const POLL_INTERVAL_MS = 2000;
const FETCH_TIMEOUT_MS = 5000;
const DETAIL_KINDS = ["replica", "tenant", "request"];

const RENDERERS_BY_ID = {
  summary: renderSummary, problems: renderProblems, slo: renderSlo, errors: renderErrors, "hit-rate": renderHitRate,
  ttft: renderTtft, queue: renderQueue, pools: renderPools, requests: renderRequestList, misses: renderMisses,
  tenants: renderTenants, layers: renderLayers,
};

const dialog = document.querySelector("dialog");
const help = document.getElementById("help");
const state = {
  view: null, history: null, requests: null, detail: null, updatedAt: null, isStale: false,
  options: { range: "300", list: "ttft", layout: "tiles" },
};

const patchElement = (id, ...children) =>
  patchChildren(document.getElementById(id), [...html("div", {}, children).childNodes]);

const getSubject = () => [...new URLSearchParams(location.hash.slice(1))].find(([kind]) => DETAIL_KINDS.includes(kind));

function renderAge() {
  if (!state.isStale || !state.updatedAt) return null;
  const age = formatDuration(Math.max(1, Math.round(Date.now() / 1000 - state.updatedAt)));
  return `This data is ${age} old: it is from ${formatTime(state.updatedAt)}.`;
}

function renderDetail() {
  const [kind, name] = getSubject() ?? [];
  if (!kind) return [];
  return [
    html("p", { class: "stale", "data-key": "age" }, renderAge()),
    kind === "request" ? renderRequest(state, name, state.detail) : renderHistory(state, kind, name, state.detail),
  ];
}

function renderPage() {
  patchElement("age", renderAge());
  patchElement("detail", renderDetail());
  if (!state.view) return;
  for (const [id, render] of Object.entries(RENDERERS_BY_ID)) patchElement(id, render(state));
}

async function fetchJson(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) }).catch(() => null);
  if (response === null) throw new Error("The router is not answering");
  if (response.status === 404) throw new Error(await response.text());
  if (!response.ok) throw new Error(`Not updating: ${url.split("?")[0]} returned ${response.status}`);
  return response.json();
}

function getDetailSource() {
  const [kind, name] = getSubject() ?? [];
  if (kind === "request") {
    const time = new URLSearchParams(location.hash.slice(1)).get("time");
    return `request.json?${new URLSearchParams({ id: name, ...(time && { time }) })}`;
  }
  return kind && `history.json?${new URLSearchParams({ kind, name, seconds: state.options.range })}`;
}

// A failed update keeps the last history, and `updateOverview` reports the failure.
async function updateDetail() {
  const url = getDetailSource();
  if (!url) return;
  const detail = await fetchJson(url).catch((error) => (url.startsWith("request.json") ? { error: error.message } : state.detail));
  if (url !== getDetailSource()) return;
  state.detail = detail;
  patchElement("detail", renderDetail());
}

// The status is "Live" only after the responses have been rendered in full.
async function updateOverview() {
  let status = "Live";
  try {
    const query = `?seconds=${state.options.range}`;
    const [view, history, requests] = await Promise.all(["dashboard.json", `history.json${query}`, `requests${query}`].map(fetchJson));
    Object.assign(state, { view, history, requests, updatedAt: Date.now() / 1000, isStale: false });
    renderPage();
  } catch (error) {
    status = error.message;
    state.isStale = true;
  }
  document.body.classList.toggle("offline", state.isStale);
  patchElement("connection", status);
  if (state.isStale) renderPage();
}

// Polls are sequential, so that a slow response cannot overwrite a newer one. A finished request does not change.
async function pollRouter() {
  await Promise.allSettled([updateOverview(), getSubject()?.[0] !== "request" && updateDetail()]);
  setTimeout(pollRouter, POLL_INTERVAL_MS);
}

function openDetail() {
  state.detail = null;
  patchElement("detail", renderDetail());
  if (!getSubject()) return dialog.close();
  if (!dialog.open) dialog.showModal();
  return updateDetail();
}

function showHelp({ target }) {
  const term = target.closest?.("[data-help]");
  help.hidePopover();
  if (!term) return;
  help.textContent = term.dataset.help;
  help.showPopover();
  const { left, top, bottom } = term.getBoundingClientRect();
  help.style.left = `${Math.max(8, Math.min(left, document.documentElement.clientWidth - help.offsetWidth - 8))}px`;
  help.style.top = `${top > help.offsetHeight + 12 ? top - help.offsetHeight - 6 : bottom + 6}px`;
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-option]");
  if (!button) return;
  state.options[button.dataset.option] = button.value;
  if (button.dataset.option === "range") updateDetail();
  renderPage();
});
document.getElementById("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = getDetailUrl("request", new FormData(event.target).get("id").trim());
});
// Unlike an assignment to `location.hash`, this does not scroll to the top.
dialog.addEventListener("close", () => !dialog.open && getSubject() && history.pushState(null, "", location.pathname));
addEventListener("hashchange", openDetail);
for (const type of ["pointerover", "focusin", "click"]) document.addEventListener(type, showHelp);
document.addEventListener("scroll", () => help.hidePopover(), { capture: true });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderPage);

openDetail();
pollRouter();
