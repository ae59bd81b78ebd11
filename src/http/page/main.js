// Shows the view that the URL names, and keeps it fresh.

import { actions } from "./actions.js";
import * as api from "./api.js";
import { remember } from "./charts.js";
import { byId, h } from "./dom.js";
import { problems } from "./groups.js";
import { list } from "./list.js";
import { message } from "./message.js";
import { overview } from "./overview.js";
import { badge, empty, heading } from "./parts.js";
import { patch } from "./patch.js";
import { refresh, startPolling } from "./poll.js";
import { currentRoute, href } from "./routes.js";
import { number, time } from "./text.js";

/** @import { View } from "./shapes.js" */

const VIEWS = new Map(Object.entries({ "": overview, problems, list, message, actions }));
const SECTIONS = { "": "Overview", problems: "Dead and quarantined", actions: "Actions" };

const main = byId("view", HTMLElement);
const sought = byId("sought", HTMLInputElement);

let problemCount = 0;
/** When the current route was last drawn. @type {string?} */
let drawnAt = null;

/** @type {View} */
const nowhere = async () => [heading("No such page"), empty("This link leads nowhere")];

/** @param {AbortSignal} signal */
async function draw(signal) {
  const { view, query } = currentRoute();
  try {
    // On every route, so that the charts have no gap after a look at a message.
    const boxes = await api.status(signal);
    remember(boxes);
    problemCount = boxes.reduce((sum, box) => sum + box.dead + box.quarantined, 0);
    const content = await (VIEWS.get(view) ?? nowhere)(query, boxes, signal);
    if (signal.aborted) return;
    drawSections();
    show(content);
    showTrouble(null);
    drawnAt = new Date().toISOString();
  } catch (error) {
    if (signal.aborted) return;
    if (!drawnAt) show([]);
    showTrouble(error instanceof Error ? error.message : String(error));
  }
}

/** @param {Node[]} content */
function show(content) {
  const hadFocus = main.contains(document.activeElement);
  patch(main, content);
  // A button goes when its work is done. The keyboard should not have to start again from the top.
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  const title = main.querySelector("h1")?.textContent;
  document.title = title ? `${title} · postbox` : "postbox";
  main.setAttribute("aria-label", title ?? "Content");
}

/** @param {string?} trouble */
function showTrouble(trouble) {
  const advice = `Trying again.${drawnAt ? ` What is below is from ${time(drawnAt)}.` : ""}`;
  const notice = trouble && h("div.notice.bad", {}, h("div", {}, h("strong", {}, trouble), h("p", {}, advice)));
  patch(byId("trouble", HTMLElement), notice ? [notice] : []);
  main.classList.toggle("stale", trouble !== null);
}

function drawSections() {
  const links = Object.entries(SECTIONS).map(([view, label]) => {
    const count = view === "problems" && problemCount > 0 && [" ", badge(number(problemCount), "bad")];
    return h("a", { href: href(view), "aria-current": view === currentRoute().view && "page" }, label, count);
  });
  patch(byId("sections", HTMLElement), links);
}

function enter() {
  drawnAt = null;
  drawSections();
  showTrouble(null);
  main.replaceChildren(h("p.loading", {}, "Loading…"));
}

addEventListener("hashchange", () => {
  enter();
  main.focus({ preventScroll: true });
  refresh();
});

addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement;
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping) return;
  event.preventDefault();
  sought.focus();
  sought.select();
});

byId("search", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  if (sought.value.trim() === "") return;
  location.hash = href("message", { message_id: sought.value });
  main.focus({ preventScroll: true });
});

enter();
startPolling(draw);
