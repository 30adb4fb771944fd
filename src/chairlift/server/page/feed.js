// Follows the server's steps, and shows its figures.

let watching = null, models = [], latest = null, heardAt = 0, live = false;
let steps = [], gaps = [], lanes = 0;
const sampledAt = new Map(), letters = new Map(); // by request

// A hidden tab lets go of the feed, so that it costs the server nothing.
async function watch() {
  watching?.abort();
  const { signal } = (watching = new AbortController());
  while (!signal.aborted && !document.hidden) {
    const trouble = await follow(signal);
    if (signal.aborted) return;
    disconnect(trouble);
    await pause(trouble.status === 401 ? 3000 : 1000);
  }
}

// Returns what ended it.
async function follow(outer) {
  const attempt = new AbortController(), { signal } = attempt;
  const leave = () => attempt.abort();
  let silence = setTimeout(leave, SILENCE);
  outer.addEventListener("abort", leave);
  try {
    offer((await (await call("v1/models", signal)).json()).data);
    const response = await call(`live?model=${encodeURIComponent($("model").value)}`, signal);
    [steps, gaps, lanes] = [[], [], 0];
    sampledAt.clear();
    letters.clear();
    for await (const line of linesOf(response)) {
      clearTimeout(silence);
      silence = setTimeout(leave, SILENCE);
      absorb(JSON.parse(line));
    }
    return new Error("The server is shutting down. Waiting for it to come back…");
  } catch (error) {
    if (error instanceof Refusal) return error;
    return new Error(`The server ${signal.aborted ? "does not answer" : "cannot be reached"}. Trying again…`);
  } finally {
    clearTimeout(silence);
    outer.removeEventListener("abort", leave);
    leave();
  }
}

function offer(listed) {
  const chosen = $("model").value, ids = (entries) => entries.map(({ id }) => id).join("\n");
  if (ids(listed) !== ids(models)) {
    $("model").replaceChildren(...listed.map(({ id }) => new Option(id, id)));
    $("model").value = (listed.find(({ id }) => id === chosen) ?? listed.find(generates) ?? listed[0])?.id ?? "";
  }
  models = listed;
  $("model").hidden = models.length < 2;
  const chats = generates(chosenModel());
  [$("ask").hidden, $("compare").hidden] = [!chats, chats];
  show("unit", chats ? "Tokens/s" : "Read tokens/s");
}

function generates(model) {
  return (model?.task ?? "generate") === "generate";
}

function report(trouble) {
  show("trouble", trouble);
  $("trouble").hidden = !trouble;
  enable();
}

function disconnect({ message, status }) {
  const locked = status === 401, newly = locked && $("unlock").hidden;
  live = false;
  $("unlock").hidden = !locked;
  document.body.classList.add("stale");
  for (const figure of document.querySelectorAll("dd")) figure.textContent = "–";
  show("about", locked ? "This server needs its API key." : "Not connected");
  report(!locked ? message : key ? "That key is wrong." : "");
  if (newly) $("key").select();
}

function absorb(frame) {
  [latest, heardAt, live] = [frame, performance.now(), true];
  for (const { end, sampled, work } of frame.steps) {
    for (const request of sampled) {
      if (sampledAt.has(request)) gaps.push({ end, length: end - sampledAt.get(request) });
      sampledAt.set(request, end);
    }
    lanes = work.reduce((most, [slot]) => Math.max(most, slot + 1), lanes);
  }
  const recent = ({ end }) => end > frame.now - SPAN;
  [steps, gaps] = [steps.concat(frame.steps).filter(recent), gaps.filter(recent)];
  lanes = Math.max(lanes, Math.min(frame.slots, 8));
  for (const [request, end] of sampledAt) if (end < frame.now - 600) sampledAt.delete(request);
  for (const news of frame.marked) cards.get(`${news.seed} ${news.choice}`)?.place(news);

  const lengths = Float64Array.from(gaps, ({ length }) => length).sort();
  const time = (s) => (s === undefined ? "–" : s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`);
  const tokens = generates(chosenModel()) ? ({ output }) => output : ({ work }) => sum(work.map((each) => each[3]));
  const speed = sum(steps.filter(({ end }) => end > frame.now - 2).map(tokens)) / 2;
  const whole = frame.kv_usage !== null; // only an operator sees what other clients do
  show("about", `${models.length < 2 ? `${frame.model} · ` : ""}${frame.about}${whole ? "" : " · your requests only"}`);
  show("running", `${frame.running} / ${frame.slots}`);
  show("waiting", count(frame.waiting));
  show("kv", whole ? `${(100 * frame.kv_usage).toFixed(1)}%` : "–");
  show("speed", isNaN(speed) ? "–" : count(Math.round(speed))); // only an operator is told a chunk's size
  show("loaded", models.length < 2 ? "" : `Loaded: ${frame.loaded.join(", ") || "none"}`);
  show("gap", time(lengths[lengths.length >> 1]));
  show("longest", time(lengths.at(-1)));
  $("unlock").hidden = true;
  document.body.classList.remove("stale");
  report(frame.fault ?? (frame.in_step > 5 ? `The engine has been in one step for ${Math.floor(frame.in_step)} s.` : ""));
}
