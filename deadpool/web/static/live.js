// Keeps the page current. Everything else works without scripts.
const EVERY = 5000;
let editing = false;

// Replacing the page now would lose what the reader has typed, selected, tabbed to or is pressing.
const busy = () => editing || !getSelection().isCollapsed || document.querySelector("main :focus-visible, main :active");

async function refresh() {
  let stale = !document.hidden;
  try {
    if (!document.hidden && !busy()) {
      const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(30000) });
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
      if (fresh && !busy()) {
        document.querySelector("main").replaceWith(fresh);
        stale = false;
      }
    }
  } catch {
    // The server is away: the badge says so until it is back.
  }
  document.getElementById("stale").hidden = !stale;
  setTimeout(refresh, EVERY);
}

setTimeout(refresh, EVERY);
addEventListener("input", () => (editing = true));
addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
