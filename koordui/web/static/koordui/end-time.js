// Shows the field of changes/parts/end_time.html in the browser's time zone, and posts its value in UTC.

/** @type {[name: string, minutes: number][]} */
const UNITS = [["day", 1440], ["hour", 60], ["minute", 1]];

/** The two largest units, such as "3 days 2 hours". */
function duration(minutes) {
  const first = UNITS.findIndex(([, size]) => minutes >= size);
  const [[large, largeSize], [small, smallSize] = ["", 1]] = UNITS.slice(first);
  const rounded = Math.round(minutes / smallSize) * smallSize;
  /** @type {[count: number, unit: string][]} */
  const counts = [[Math.floor(rounded / largeSize), large], [(rounded % largeSize) / smallSize, small]];
  return counts.filter(([count]) => count).map(([count, unit]) => `${count} ${unit}${count > 1 ? "s" : ""}`).join(" ");
}

class EndTime extends HTMLElement {
  connectedCallback() {
    if (this.posted) return;
    const input = this.querySelector("input");
    const slot = this.querySelector("[data-duration]");
    const help = slot.textContent;
    this.posted = Object.assign(document.createElement("input"), { type: "hidden", name: input.name });
    this.append(this.posted);
    input.removeAttribute("name");

    const given = input.getAttribute("value") ?? "";
    const time = new Date(/(Z|[+-]\d\d:\d\d)$/.test(given) ? given : `${given}Z`);
    if (given && !Number.isNaN(time.getTime())) input.value = new Date(time.getTime() - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
    this.querySelector("[data-zone]").textContent = `The time is in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;

    const update = () => {
      const end = new Date(input.value);
      const isStart = this.posted.name === "starts_at";
      const start = /** @type {HTMLInputElement} */ (input.form?.querySelector("#starts_at"));
      const since = (!isStart && new Date(start?.value).getTime()) || Date.now();
      const minutes = Math.ceil((end.getTime() - since) / 60_000);
      this.posted.value = Number.isNaN(minutes) ? input.value : end.toISOString();
      const withLoan = !isStart && input.form?.querySelector("[data-code=ends_with_loan]");
      const ifEmpty = withLoan ? "If you leave it empty, the change ends with the loan." : help;
      const tooEarly = end.getTime() > Date.now() ? "That is not after the start." : "That time has passed.";
      slot.textContent = Number.isNaN(minutes) ? ifEmpty : minutes > 0 ? `The change ${isStart ? "starts in" : "lasts for"} ${duration(minutes)}.` : tooEarly;
    };
    input.addEventListener("input", update);
    input.form?.addEventListener("editor:previewed", update);
    update();
  }
}

customElements.define("end-time", EndTime);

/** Offers the browser's time zone for a weekly schedule. */
class WeeklyTimes extends HTMLElement {
  connectedCallback() {
    const zone = /** @type {HTMLInputElement} */ (this.querySelector("[name=time_zone]"));
    zone.value ||= Intl.DateTimeFormat().resolvedOptions().timeZone;
  }
}

customElements.define("weekly-times", WeeklyTimes);
