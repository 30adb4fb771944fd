// The key and the choice of model, and then the first calls.

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  try { sessionStorage.setItem(BASE, key); } catch { /* as above */ }
  report("");
  $("key").select();
  watch();
};
$("model").onchange = () => {
  startAgain();
  watch();
};
document.onvisibilitychange = watch;
watch();
draw();
