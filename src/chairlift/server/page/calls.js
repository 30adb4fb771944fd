// Calls to the server, with the key.

class Refusal extends Error {
  constructor(message, status) { super(message); this.status = status; }
}

let key = "";
try { key = sessionStorage.getItem(BASE) ?? ""; } catch { /* storage may be forbidden */ }

async function call(path, signal, body) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds no more
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(BASE + path, { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const said = await response.json().catch(() => null); // a proxy's page is not JSON
  throw new Refusal(said?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
