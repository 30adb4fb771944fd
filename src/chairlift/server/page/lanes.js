// Draws what each slot did.

function draw() {
  setTimeout(requestAnimationFrame, steps.length ? 40 : 200, draw); // the engine may share these cores
  if (!latest) return;
  const canvas = $("lanes"), pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  const left = 22, floor = height - 20, pitch = floor / lanes;
  const [soft, page] = ["--soft", "--page"].map((name) => style.getPropertyValue(name));
  const now = latest.now + Math.min((performance.now() - heardAt) / 1000, 0.5) - 0.2;
  const x = (time) => Math.round(Math.max(left, width - ((now - time) / SPAN) * (width - left)));
  const middle = (slot) => (slot + 0.5) * pitch;
  const write = (text, at, y, ink, align = "left") => {
    [pen.fillStyle, pen.textAlign] = [ink, align];
    pen.fillText(text, at, y);
  };
  [pen.font, pen.textBaseline] = ["11px system-ui", "middle"];

  for (let slot = 0; slot < lanes; slot++) {
    pen.fillStyle = page;
    pen.fillRect(left, (slot + 0.1) * pitch, width, 0.8 * pitch);
    if (slot % Math.ceil(12 / pitch) === 0) write(slot + 1, 0, Math.max(middle(slot), 6), soft);
  }
  for (let ago = 0; ago <= SPAN; ago += 2) {
    const at = x(now - ago), align = ago === 0 ? "right" : ago === SPAN ? "left" : "center";
    write(ago ? `−${ago} s` : "now", at, floor + 12, soft, align);
    pen.fillRect(Math.min(at, width - 1), floor, 1, 4);
  }

  const starts = new Map(); // of each stay in a lane
  for (const { start, end, work } of steps) {
    for (const [slot, request, kind] of work) {
      const thickness = (kind === "speculation" ? 0.5 : 0.8) * pitch, stay = `${slot} ${request}`;
      pen.globalAlpha = kind === "prefill" ? 0.35 : 1;
      pen.fillStyle = colour(request);
      if (kind === "preemption") write("×", x(start), middle(slot), style.color);
      else pen.fillRect(x(start), middle(slot) - thickness / 2, x(end) - x(start), thickness);
      if (letters.has(request) && !starts.has(stay)) starts.set(stay, [slot, request, x(start)]);
    }
  }
  [pen.globalAlpha, pen.font] = [1, "bold 11px system-ui"];
  for (const [slot, request, at] of starts.values()) {
    const tall = Math.max(0.8 * pitch, 12);
    pen.fillStyle = colour(request);
    pen.fillRect(at, middle(slot) - tall / 2, 15, tall);
    write(letters.get(request), at + 7.5, middle(slot) + 1, "#fff", "center");
  }
}
