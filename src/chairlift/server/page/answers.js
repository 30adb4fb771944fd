// A conversation or a burst, with a card for each answer.

let asking = null, conversation = [];
const cards = new Map(); // by seed and choice

class Card {
  constructor(limit, question) {
    this.limit = limit;
    this.letter = String.fromCharCode(65 + ($("answers").children.length % 26));
    this.box = $("answers").appendChild($("card").content.firstElementChild.cloneNode(true));
    [this.badge, this.state, this.bar, this.page, this.thought, this.text] = this.box.querySelectorAll("article > * > *, p");
    this.box.querySelector("h2").textContent = question;
    this.badge.textContent = this.letter;
    this.say("Waiting for a slot");
  }

  say(state, kind = "busy") {
    [this.state.textContent, this.box.className, this.bar.hidden] = [state, kind, true];
  }

  place({ request, read, prompt, limit }) {
    letters.set(request, this.letter);
    this.badge.style.background = colour(request);
    if (limit < this.limit) [this.limit, this.full] = [limit, true];
    if (this.reason) return this.finish(this.reason);
    if (this.ended || this.begun) return;
    if (read === null) return this.say(`Reading ${count(prompt)} tokens`);
    this.say(`Read ${count(read)} of ${count(prompt)} tokens`);
    [this.bar.value, this.bar.hidden] = [read / prompt, false];
  }

  write({ content, reasoning }) {
    if (!content && !reasoning) return;
    const { page } = this, following = page.scrollTop + page.clientHeight > page.scrollHeight - 24;
    if (reasoning) this.thought.append(reasoning);
    if (content) this.text.append(content);
    if (following) page.scrollTop = page.scrollHeight;
    this.begun = true;
    this.say(content ? "Writing" : "Reasoning");
  }

  finish(reason) {
    [this.reason, this.ended] = [reason, true];
    const tokens = `${count(this.limit)} token${this.limit === 1 ? "" : "s"}`;
    if (reason !== "length") this.say("Finished", "");
    else this.say(`Cut off at ${tokens}${this.full ? ", where the context ends" : ""}`, "cut");
  }

  abandon(why, kind) {
    if (!this.ended) this.say(why, kind);
    this.ended = true;
  }
}

// The feed shows which lane a request has if its seed is one of those kept for this page.
async function ask(body, choices, limit, delay, signal, question = "") {
  const seed = latest.seeds[0] + Math.floor(Math.random() * (latest.seeds[1] - latest.seeds[0]));
  const own = Array.from({ length: choices }, () => new Card(limit, question));
  own.forEach((card, choice) => cards.set(`${seed} ${choice}`, card));
  let failure = "The connection was lost";
  try {
    await pause(delay);
    const response = await call("v1/chat/completions", signal, { ...body, seed, n: choices, max_tokens: limit, stream: true });
    for await (const line of linesOf(response)) {
      if (!line.startsWith("data: {")) continue;
      const { error, choices } = JSON.parse(line.slice(6));
      if (error) throw new Refusal(error.message);
      for (const { index, delta, finish_reason } of choices) {
        own[index].write(delta);
        if (finish_reason) own[index].finish(finish_reason);
      }
    }
  } catch (error) {
    if (error instanceof Refusal) failure = error.message;
  }
  for (const card of own) card.abandon(...(signal.aborted ? ["Stopped", "cut"] : [failure, "failed"]));
  $("answers").querySelector(question ? "article:last-child.failed" : ".failed")?.scrollIntoView({ block: "nearest" });
  return own;
}

// A file that cannot be read is sent with no data, and the server's refusal is shown.
function filePart(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((done) => (reader.onloadend = () => done({ type: "file", file: { file_data: reader.result } })));
}

function chosenModel() {
  return models.find(({ id }) => id === $("model").value);
}

function enable() {
  $("one").disabled = $("burst").disabled = !live || !!asking;
  $("score").disabled = !live;
  $("new").disabled = !!asking || !$("answers").children.length;
  $("stop").disabled = !asking;
  $("model").disabled = !!asking;
}

function startAgain() {
  conversation = [];
  cards.clear();
  letters.clear();
  for (const id of ["answers", "scores"]) $(id).replaceChildren();
  $("note").hidden = true;
  enable();
}

// A turn that got no answer is left out of the conversation, and its question stays in the form.
async function takeTurn(message, limit, signal) {
  if ($("answers").className !== "single") startAgain();
  $("answers").className = "single";
  const question = $("prompt").value, messages = [...conversation, message];
  const [{ text, thought }] = await ask({ model: $("model").value, messages }, 1, limit, 0, signal, question);
  if (!text.textContent) return;
  const reasoning = thought.textContent || undefined;
  conversation = [...messages, { role: "assistant", content: text.textContent, reasoning }];
  if ($("prompt").value === question) $("prompt").value = $("pictures").value = "";
}

// A burst is four requests of three choices, since a browser opens only six connections to a host.
async function burst(message, limit, signal) {
  startAgain();
  [$("answers").className, $("note").hidden] = ["", false];
  const body = { model: $("model").value, messages: [message], temperature: 0.9 };
  await Promise.all(SHARES.map((share, i) => ask(body, 3, Math.ceil(share * limit), 400 * i, signal)));
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const send = event.submitter === $("burst") ? burst : takeTurn;
  const { signal } = (asking = new AbortController());
  enable();
  const files = await Promise.all([...$("pictures").files].map(filePart));
  const content = files.length ? [...files, { type: "text", text: $("prompt").value }] : $("prompt").value;
  await send({ role: "user", content }, $("limit").valueAsNumber, signal);
  asking = null;
  enable();
};
$("new").onclick = startAgain;
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("one").click();
};
$("stop").onclick = () => asking.abort();
