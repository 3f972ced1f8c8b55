// Types for checking the pages' scripts in `make lint`. No browser loads this file.

/** From django-htmx, on every page. */
declare const htmx: {
  process(element: Element): void;
  trigger(element: Element, event: string): void;
};

interface Window {
  /** From the plotly package, once charts.js has loaded it. */
  Plotly?: { react(element: Element, data: object[], layout: object, config: object): Promise<unknown> };
}

interface HtmxEvent extends Event {
  detail: { xhr: XMLHttpRequest; target: HTMLElement; requestConfig: { path: string }; shouldSwap: boolean };
}

type Before<Text, Sign extends string> = Text extends `${infer Start}${Sign}${string}` ? Start : Text;
type Tag<Selector> = Before<Before<Before<Selector, "[">, ".">, "#">;

/** The element that a selector such as "form[data-editor]" or "input#search" finds. Without a tag, any HTML element. */
type Selected<Selector extends string> = Selector extends `${string}${" " | ","}${string}`
  ? HTMLElement
  : Tag<Selector> extends keyof HTMLElementTagNameMap
    ? HTMLElementTagNameMap[Tag<Selector>]
    : HTMLElement;

interface ParentNode {
  querySelector<Selector extends string>(selector: Selector): Selected<Selector> | null;
  querySelectorAll<Selector extends string>(selector: Selector): NodeListOf<Selected<Selector>>;
}

interface Element {
  closest<Selector extends string>(selector: Selector): Selected<Selector> | null;
}

/** An event on a page. Its target is an element, where the standard types know only of an EventTarget. */
type PageEvent<Type extends string> = (Type extends `htmx:${string}`
  ? HtmxEvent
  : Type extends keyof HTMLElementEventMap
    ? HTMLElementEventMap[Type]
    : Event) & { target: HTMLElement; currentTarget: HTMLElement };

interface Document {
  addEventListener<Type extends string>(type: Type, listener: (event: PageEvent<Type>) => void): void;
}

interface HTMLElement {
  addEventListener<Type extends string>(type: Type, listener: (event: PageEvent<Type>) => void): void;
}

interface HTMLFormElement {
  addEventListener<Type extends string>(type: Type, listener: (event: PageEvent<Type>) => void): void;
}
