// What every page does: send its forms, show what went wrong, and keep its live parts current.
export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const element = (tag, values) => Object.assign(document.createElement(tag), values);
export const hooks = { beforeSubmit: async () => {} };
const OFFLINE = "The server does not answer. Start h3core ui again. Runs go on, and what you typed stays here.";

function showOffline(text) {
  Object.assign($("#offline"), { textContent: text ?? "", hidden: !text });
}

async function reach(url, options) {
  const response = await fetch(url, options).catch(() => null);
  const answer = response?.ok ? null : await response?.json().catch(() => null) ?? { error: OFFLINE };
  showOffline(answer && (answer.error === OFFLINE || response.status === 403) ? answer.error : null);
  if (answer) throw answer;
  return response;
}

export const get = async (url, values) => (await reach(`${url}?${new URLSearchParams(values)}`)).json();
export const post = async (url, values) => (await reach(url, { method: "POST", body: new URLSearchParams(values) })).json();

export function say(text) {
  const message = Object.assign($("#message"), { textContent: text ?? "", hidden: !text });
  clearTimeout(message.timer);
  message.timer = setTimeout(() => (message.hidden = true), 7000);
}

// Shows an error in a form or a card. `choices` become buttons under it.
export function showProblem(box, problem, choices = {}) {
  const place = $(".problem", box);
  if (!place) return problem && say(problem.error);
  place.hidden = !problem;
  place.textContent = problem ? (problem.line ? `Line ${problem.line}: ` : "") + (problem.error ?? problem) : "";
  if (problem?.theirs !== undefined) place.append(element("pre", { textContent: problem.theirs }));
  if (Object.keys(choices).length) place.append(element("div"));
  for (const [textContent, onclick] of Object.entries(choices)) place.append(element("button", { type: "button", textContent, onclick }));
}

let latest = 0;
export async function refresh() {
  const turn = ++latest, response = await reach(location.href).catch(() => null);
  const page = response && new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page || turn !== latest) return;
  for (const part of $$("[data-live]")) {
    const html = page.getElementById(part.id)?.innerHTML;
    if (html === undefined || html === part.served || part.contains(getSelection().anchorNode) && !getSelection().isCollapsed) continue;
    const ticked = $$("input:checked", part).map(box => box.value), controls = "a, button, input, summary";
    const focused = $$(controls, part).indexOf(document.activeElement), scrolled = $(".log", part)?.scrollTop;
    part.innerHTML = part.served = html;
    for (const box of $$("input[type=checkbox]", part)) box.checked = ticked.includes(box.value);
    $$(controls, part)[focused]?.focus({ preventScroll: true });
    if (scrolled && $(".log", part)) $(".log", part).scrollTop = scrolled;
  }
  $("a[data-follow]")?.click();
}

export async function follow(answer) {
  if (answer.go || answer.reload) {
    if (answer.message) sessionStorage.message = answer.message;
    return answer.go ? location.assign(answer.go) : location.reload();
  }
  say(answer.message);
  if (typeof answer.refresh === "string") history.replaceState(null, "", answer.refresh);
  if (answer.refresh) await refresh();
  document.getElementById(answer.show)?.scrollIntoView({ block: "center" });
}

const hasUnsavedText = () => $$("[data-precious]").some(area => area.value !== area.defaultValue);

function selectLine(area, number) {
  const lines = area.value.split("\n"), start = lines.slice(0, number - 1).join("\n").length + (number > 1);
  area.focus({ preventScroll: true });
  area.setSelectionRange(start, start + (lines[number - 1] ?? "").length);
  area.scrollTop = (number - 5) * parseFloat(getComputedStyle(area).lineHeight);
}

document.addEventListener("submit", async event => {
  const form = event.target, button = event.submitter ?? $("button", form) ?? {}, precious = $("[data-precious]", form);
  if (form.id === "upload") return event.preventDefault();
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (button.disabled) return;
  if (!precious && form.action.endsWith("/start") && hasUnsavedText()) return say("Save your changes to the config first.");
  button.disabled = true;
  try {
    await hooks.beforeSubmit();
    const answer = await post(form.getAttribute("action"), new FormData(form));
    showProblem(form, null);
    if (precious) precious.defaultValue = precious.value;
    await follow(answer);
  } catch (problem) {
    const overwrite = () => { form.elements.id.value = problem.id; form.requestSubmit(); };
    showProblem(form, problem, problem.id ? { "Save mine instead": overwrite } : {});
    if (problem.line) selectLine(precious, problem.line);
  }
  button.disabled = false;
});

addEventListener("beforeunload", event => {
  if (hasUnsavedText() || $("#upload progress")?.hidden === false) event.preventDefault();
});

function send(url, file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });  // fetch reports no progress
    request.upload.onprogress = event => onProgress(event.loaded);
    request.onloadend = () => (request.status === 200 ? resolve() : reject(request.response?.error ?? `${file.name} did not arrive. It may be over the limit, or the disk full, or the server stopped.`));
    request.open("PUT", url);
    request.send(file);
  });
}

$("#upload input[type=file]")?.addEventListener("change", async ({ target: input }) => {
  const form = input.form, bar = $("progress", form), folder = form.elements.folder.value.trim(), files = [...input.files], problems = [];
  let done = 0;
  Object.assign(bar, { hidden: false, value: 0, max: files.reduce((sum, file) => sum + file.size, 1) });
  for (const file of files) {
    const url = `${form.action}?${new URLSearchParams({ name: `${folder}/${file.name}` })}`;
    await send(url, file, sent => (bar.value = done + sent)).catch(problem => problems.push(problem));
    done += file.size;
  }
  bar.hidden = true;
  input.value = "";
  showProblem(form, problems.length ? { error: [...new Set(problems)].join("\n") } : null);
  if (problems.length < files.length) $("#prepare").elements.source.value = folder;
  await follow({ refresh: true, message: `Uploaded ${files.length - problems.length} of ${files.length} files.` });
});

document.addEventListener("click", ({ target }) => {
  if (!target.dataset?.source) return;
  $("#prepare").elements.source.value = target.dataset.source;
  $("#prepare").elements.dataset.focus();
});

for (const select of $$("select[data-hints]")) {
  select.onchange = () => (select.nextElementSibling.textContent = select.selectedOptions[0].dataset.hint);
  select.onchange();
}

// The token has become a cookie, and need not stay in the address.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);
say(sessionStorage.message);
delete sessionStorage.message;
for (const part of $$("[data-live]")) part.served = part.innerHTML;
const keepCurrent = () => setTimeout(async () => { if (!document.hidden) await refresh(); keepCurrent(); }, 1500);
if ($("[data-live]")) keepCurrent();
