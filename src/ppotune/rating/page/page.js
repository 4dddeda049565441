"use strict";
// The server holds all state, and sends the whole view at each change. Texts are only ever set
// as textContent, so no response can become markup.

const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const action = (name) => $(`[data-action=${name}]`);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const message = $("#message");
const hasKeyboard = matchMedia("(hover: hover)").matches;
let view = null;
let problem = "";
let isSending = false;
let isFollowing = true;

function setText(element, text) {
  // Writing an equal text would drop the reader's selection.
  if (element.textContent !== text) element.textContent = text;
}

async function send(name, values = {}) {
  if (isSending) return false;
  isSending = true;
  try {
    const reply = await fetch(name, { method: "POST", body: JSON.stringify(values) });
    problem = reply.ok ? "" : await reply.text();
  } catch {
    problem = "That was not saved, since ppotune does not answer.";
  }
  isSending = false;
  showError();
  return !problem;
}

function showError() {
  setText($("#error"), problem || view?.error || "");
  $("#error").hidden = !$("#error").textContent;
}

function showHeader() {
  const [taken, prompts] = view.prompts ?? [];
  const facts = [
    view.canTeach ? counted(view.ratings, "rating") : "Blind test",
    view.activity && `${view.activity}…`,
    taken && `prompt ${((taken - 1) % prompts) + 1} of ${prompts}`,
  ];
  setText($("#model"), view.model.replace(/\/+$/, "").split("/").pop());
  setText($("#status"), facts.filter(Boolean).join(" · "));
  $("#modes").hidden = !view.canTeach;
  $("#teach").ariaPressed = !view.isBlind;
  $("#blind").ariaPressed = view.isBlind;
}

function showTally() {
  const { wins, decided, ties, interval } = view.tally;
  const range = interval ? ` The 95% interval is ${interval.map(percent).join(" to ")}.` : "";
  const result = decided
    ? `The tuned model won ${wins} of ${decided} (${percent(wins / decided)}).${range}`
    : "One response is the tuned model's, and one the original's. Nothing trains here.";
  setText($("#result"), result + (ties ? ` Not counted: ${ties} without a winner.` : ""));
  $("#tally").hidden = !view.isBlind;
  $("#scale").hidden = !interval;
  if (interval) {
    $("#interval").style.left = percent(interval[0]);
    $("#interval").style.right = percent(1 - interval[1]);
    $("#share").style.left = percent(wins / decided);
  }
}

function showChat() {
  const turns = view.chat.map(({ role, text }) => {
    const turn = Object.assign(document.createElement("li"), { textContent: text, dir: "auto" });
    turn.dataset.role = role;
    return turn;
  });
  $("#chat").replaceChildren(...turns);
}

function showPair() {
  const { pair } = view;
  $("#pair").hidden = $("#choices").hidden = !pair;
  $("#pair").dataset.number = pair?.number ?? "";
  $("#pair").ariaBusy = Boolean(pair && !pair.isReady);
  for (const [side, card] of all("article").entries()) {
    const { text, finished } = pair?.responses[side] ?? { text: "" };
    const remark = !finished ? "cut off" : text.trim() ? "" : "empty";
    setText(card.querySelector("p"), text.replace(/^ /, ""));
    setText(card.querySelector("small"), pair?.isReady ? remark : "");
    card.classList.toggle("writing", Boolean(pair && !pair.isReady && !finished));
  }
  for (const button of all("[data-choice]")) button.disabled = !pair?.isReady;
  action("stop").hidden = !pair || pair.isReady;
  action("try_again").hidden = !pair?.isReady;
  $("#staying").hidden = !pair || pair.isTyped;
}

function show(next) {
  const before = view;
  view = next;
  showHeader();
  showTally();
  showPair();
  showError();
  setText($("#note"), view.note);
  const effect = view.isBlind ? "" : ", and the model learns from your choice";
  setText($("#welcome"), `Write a message. You then pick the better of two responses${effect}.`);
  $("#welcome").hidden = view.chat.length > 0;
  action("next_prompt").hidden = !view.prompts;
  action("undo").disabled = !view.canUndo;
  message.placeholder = view.pair ? "Or write another message" : "Write a message";
  if (JSON.stringify(before?.chat) !== JSON.stringify(view.chat)) showChat();
  const isNew = !before || before.pair?.number !== view.pair?.number;
  if (isNew && !view.pair && hasKeyboard) message.focus();
  // Growing responses push the last message up to the top, unless the reader scrolls.
  isFollowing ||= isNew;
  if (isFollowing) $("#chat").lastChild?.scrollIntoView();
  isFollowing &&= view.pair?.isReady === false;
}

for (const kind of ["wheel", "pointerdown"]) {
  $("main").addEventListener(kind, () => (isFollowing = false), { passive: true });
}

for (const button of all("[data-choice]")) {
  button.onclick = async () => {
    const values = { number: view.pair.number, choice: button.dataset.choice };
    if (await send("choose", { ...values, stays: $("#stays").checked })) $("#stays").checked = false;
  };
}
for (const button of all("[data-action]")) button.onclick = () => send(button.dataset.action);
$("#teach").onclick = () => send("set_mode", { is_blind: false });
$("#blind").onclick = () => send("set_mode", { is_blind: true });

$("#form").onsubmit = async (event) => {
  event.preventDefault();
  if (message.value.trim() && (await send("say", { text: message.value }))) {
    message.value = "";
    message.blur();
  }
};

document.onkeydown = (event) => {
  if (!view || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  let effect;
  if (event.target === message) {
    if (key === "escape") effect = () => message.blur();
    if (key === "enter" && !event.shiftKey) effect = () => $("#form").requestSubmit();
  } else if (key === "enter") {
    if (!event.target.matches("button:focus-visible")) effect = () => message.focus();
  } else if (key === "m" && view.canTeach) {
    effect = () => send("set_mode", { is_blind: !view.isBlind });
  } else if (["arrowup", "arrowdown"].includes(key)) {
    isFollowing = false;
    $("main").scrollBy(0, key === "arrowup" ? -80 : 80);
    event.preventDefault();
  } else {
    const control = all("[data-keys]").find((each) => each.dataset.keys.split(" ").includes(key));
    if (control && !control.closest("[hidden]")) effect = () => control.click();
  }
  if (effect) event.preventDefault();
  // A key that is held down must not rate the pairs that follow.
  if (effect && !event.repeat) effect();
};

const events = new EventSource("events");
events.onmessage = (event) => show(JSON.parse(event.data));
events.onopen = () => (problem = "");
events.onerror = () => {
  problem = "ppotune has stopped. Your choices are saved, and this page goes on when it starts again.";
  showError();
};
