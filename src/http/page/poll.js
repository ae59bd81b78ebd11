// Repeats one job: never two at once, less often when it is slow, and not at all in a hidden tab.

const REST_MS = { least: 2000, most: 30_000 };
const REST_PER_WORK = 5;

/** @type {(signal: AbortSignal) => Promise<void>} */
let job;
/** @type {AbortController?} */
let running = null;
let timer = 0;

/** @param {typeof job} repeated it draws nothing once its signal is aborted */
export function startPolling(repeated) {
  job = repeated;
  document.addEventListener("visibilitychange", refresh);
  refresh();
}

/** Runs the job now. One that is under way is out of date, so it is ended first. */
export function refresh() {
  clearTimeout(timer);
  if (running) running.abort();
  else if (!document.hidden) void turn();
}

async function turn() {
  running = new AbortController();
  const [{ signal }, began] = [running, performance.now()];
  try {
    await job(signal);
  } finally {
    running = null;
    const rest = Math.min(Math.max((performance.now() - began) * REST_PER_WORK, REST_MS.least), REST_MS.most);
    timer = setTimeout(refresh, signal.aborted ? 0 : rest);
  }
}
