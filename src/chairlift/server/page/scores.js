// The form for an embedder or a reranker.

async function scoresOf(query, documents) {
  const model = $("model").value;
  if (chosenModel().task === "rerank") {
    const { results } = await (await call("v1/rerank", null, { model, query, documents })).json();
    return results.map(({ index, relevance_score }) => [relevance_score, documents[index]]);
  }
  const { data } = await (await call("v1/embeddings", null, { model, input: [query, ...documents] })).json();
  const [first, ...others] = data.map(({ embedding }) => embedding);
  const dot = (a, b) => sum(a.map((value, i) => value * b[i]));
  return others.map((other, i) => [dot(first, other) / Math.sqrt(dot(first, first) * dot(other, other)), documents[i]]);
}

$("compare").onsubmit = async (event) => {
  event.preventDefault();
  const [query, ...documents] = $("texts").value.split("\n").filter((line) => line.trim());
  let lines = ["Write at least two lines."];
  try {
    if (documents.length) {
      const scores = (await scoresOf(query, documents)).sort(([a], [b]) => b - a);
      lines = scores.map(([score, text]) => `${score.toFixed(3)} · ${text}`);
    }
  } catch (error) {
    lines = [error instanceof Refusal ? error.message : "The connection was lost"];
  }
  $("scores").replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
};
