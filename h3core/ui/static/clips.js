// The grid of clips: playing, editing and the keys. What is typed stays in this browser until the server has it.
import { $, $$, element, follow, get, hooks, post, showProblem } from "./page.js";

const grid = $("#clips"), name = new URLSearchParams(location.search).get("name");
const draftKey = card => `h3core ${grid.dataset.key} ${card.dataset.place}`;
const identity = card => ({ name, id: card.dataset.id, place: card.dataset.place });
const valuesOf = (root, keys) => Object.fromEntries(keys.map(key => [key, $(`[name=${key}]`, root).value]));
let saving = Promise.resolve();

function draftOf(card) {
  const captions = $$(".caption", card).map(caption => ({
    is_raw: "raw" in caption.dataset,
    lines: $$(".line", caption).map(line => valuesOf(line, ["speaker", "language", "words", "after"])),
    ...valuesOf(caption, ["raw", "description", "soundscape", "music"]),
  }));
  return JSON.stringify({ captions, ...valuesOf(card, ["start", "end"]) });
}

function keepDraft(card) {
  card.unsaved = true;
  $(".saved", card).textContent = "Not saved yet";
  localStorage[draftKey(card)] = JSON.stringify({ id: card.dataset.id, draft: draftOf(card) });
}

function showNotes(card, notes) {
  $(".notes", card).replaceChildren(...notes.map(textContent => element("li", { textContent })));
}

async function redraw(card, id = card.dataset.id, draft = "") {
  const holder = element("template", { innerHTML: (await post("/dataset/card", { name, id, draft })).html });
  const fresh = holder.content.firstElementChild, hadFocus = card.contains(document.activeElement);
  card.replaceWith(fresh);
  if (hadFocus) fresh.focus();
  return fresh;
}

async function send(card) {
  if (!card.unsaved) return;
  const draft = draftOf(card);
  try {
    const answer = await post("/dataset/edit", { ...identity(card), draft });
    delete localStorage[draftKey(card)];
    Object.assign(card.dataset, { id: answer.id, place: answer.place });
    card.unsaved = false;
    for (const time of $$(".times input", card)) time.defaultValue = time.value;
    $(".saved", card).textContent = "Saved";
    if (draftOf(card) !== draft) keepDraft(card);
    showProblem(card, null);
    showNotes(card, answer.notes);
  } catch (problem) {
    const discard = () => { delete localStorage[draftKey(card)]; location.reload(); };
    const again = () => {
      card.dataset.id = problem.id ?? card.dataset.id;
      for (const time of $$(".times input", card)) if (problem.id && time.value === time.defaultValue) time.value = problem[time.name];
      save(card);
    };
    if (problem.is_gone) delete localStorage[draftKey(card)];
    showProblem(card, problem, { [problem.id ? "Save mine instead" : "Try again"]: again, "Discard mine": discard });
  }
}

const save = card => (saving = saving.then(() => send(card)));
hooks.beforeSubmit = () => saving;

const actions = {
  async play(card) {
    const video = $("video", card), button = $("[data-do=play]", card);
    if (!video) return;
    if (!video.paused) return video.pause();
    for (const other of $$("video")) other.pause();
    button.textContent = "…";
    const part = await get("/clip/play", { ...identity(card), ...valuesOf(card, ["start", "end"]) }).finally(() => (button.textContent = "▶"));
    const [start, end] = [part.start - part.offset, (part.end ?? Infinity) - part.offset];
    if (video.getAttribute("src") !== part.url || video.error) await new Promise((onloadedmetadata, reject) => {
      const onerror = () => reject({ error: "The browser cannot play this clip." });
      Object.assign(video, { onloadedmetadata, onerror, preload: "metadata", src: part.url });
    });
    if (video.ended || video.currentTime < start || video.currentTime > end - 0.05) video.currentTime = start;
    Object.assign(video, { hidden: false, controls: true, offset: part.offset });
    button.hidden = true;
    // A player reports its time only four times a second, which would let in the next word.
    video.onplay = () => {
      const isWithin = video.currentTime < end - 0.05;
      const timer = setInterval(() => (video.paused ? clearInterval(timer) : isWithin && video.currentTime >= end - 0.02 && video.pause()), 10);
    };
    await video.play().catch(error => { if (error.name !== "AbortError") throw { error: `The browser cannot play this: ${error.message}` }; });
  },
  mark(card, key) {
    const video = $("video", card);
    if (!video || video.hidden) return;
    $(`[name=${key}]`, card).value = (video.offset + video.currentTime).toFixed(3);
    keepDraft(card);
    return save(card);
  },
  async raw(card) {
    await save(card);
    if (card.unsaved) return;
    const wasRaw = $$(".caption[data-raw]", card).length, fresh = await redraw(card);
    if (!wasRaw) for (const caption of $$(".caption", fresh)) caption.dataset.raw = "";
    else if ($(".caption[data-raw]", fresh)) $(".saved", fresh).textContent = "The fields cannot show this text exactly";
    $("[data-do=raw]", fresh).textContent = $(".caption[data-raw]", fresh) ? "Fields" : "Raw text";
  },
  speaker(card) {
    const lines = $(".caption:not([data-raw]) .lines", card);
    lines?.append($("template", card).content.cloneNode(true));
    if (lines) $("input", lines.lastElementChild).focus();
  },
  async leaveOut(card) {
    await save(card);
    if (card.unsaved) return;
    const answer = await post("/dataset/leave-out", identity(card));
    sessionStorage.focus = $$(".clip").indexOf(card);
    await follow(answer);
  },
};

const attempt = (card, action, ...more) => Promise.resolve(actions[action](card, ...more)).catch(problem => showProblem(card, problem));

function move(card, step) {
  const cards = $$(".clip"), next = cards[card ? cards.indexOf(card) + step : 0], link = $(`a[rel=${step > 0 ? "next" : "prev"}]`);
  if (next) return next.focus();
  if (link) saving.then(() => { sessionStorage.focus = step > 0 ? 0 : 1e6; link.click(); });
}

document.addEventListener("keydown", event => {
  const { target } = event, card = target.closest(".clip"), key = event.key.toLowerCase();
  if (target.matches("input, textarea")) return void (key === "escape" && (card ? card.focus() : target.blur()));
  if (event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  const undo = () => { sessionStorage.focus = $$(".clip").indexOf(card); $("#undo form").requestSubmit(); };
  const keys = { j: () => move(card, 1), k: () => move(card, -1), u: undo, "/": () => $("[type=search]").focus() };
  if (event.ctrlKey || event.metaKey) keys.z = undo;
  if (target === card) Object.assign(keys, {
    arrowdown: keys.j, arrowright: keys.j, arrowup: keys.k, arrowleft: keys.k,
    enter: () => $$("textarea", card).find(area => area.offsetParent).focus(),
    " ": () => attempt(card, "play"), r: () => attempt(card, "raw"), x: () => attempt(card, "leaveOut"),
    i: () => attempt(card, "mark", "start"), o: () => attempt(card, "mark", "end"),
  });
  if (!Object.hasOwn(keys, key) || (event.repeat && "xuz".includes(key))) return;
  event.preventDefault();
  keys[key]();
});

grid?.addEventListener("input", ({ target }) => keepDraft(target.closest(".clip")));
grid?.addEventListener("change", ({ target }) => save(target.closest(".clip")));
grid?.addEventListener("click", ({ target }) => target.dataset.do && attempt(target.closest(".clip"), target.dataset.do));

async function followChecks(pending) {
  $("#pending").textContent = pending ? `Checking the files: ${pending.toLocaleString()} to go` : "";
  if (!pending) return;
  await new Promise(resolve => setTimeout(resolve, 700));
  const answer = await get("/dataset/notes", [["name", name], ...$$(".clip").map(card => ["id", card.dataset.id])]).catch(() => null);
  for (const card of $$(".clip")) if (answer?.notes[card.dataset.id]) showNotes(card, answer.notes[card.dataset.id]);
  if (answer) $("#noted").textContent = answer.noted;
  followChecks(answer?.pending ?? pending);
}

async function restore(card) {
  const { id, draft } = JSON.parse(localStorage[draftKey(card)]), fresh = await redraw(card, card.dataset.id, draft);
  fresh.dataset.id = id;  // if the clip has changed since, saving asks which text to keep
  keepDraft(fresh);
  await save(fresh);
}

followChecks(Number($("#pending").dataset.count));
for (const card of $$(".clip")) if (draftKey(card) in localStorage) restore(card);
if (sessionStorage.focus >= 0) $$(".clip").slice(0, Number(sessionStorage.focus) + 1).at(-1)?.focus();
delete sessionStorage.focus;
