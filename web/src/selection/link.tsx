import type { ComponentChildren } from "preact";
import { hrefWith } from "../address";
import { content } from "../content";
import { count } from "../units";
import { idOf, type Thing } from "./thing";

/** Selects a thing, which opens the inspector on it. Without children it shows the thing's name. */
export function Link({ children, ...thing }: Thing & { children?: ComponentChildren }) {
  const Tag = content.connections ? "a" : "span";
  return (
    <Tag class={`thing ${thing.kind}-name`} href={Tag === "a" ? hrefWith({ select: idOf(thing) }) : undefined}>
      {children ?? <Name {...thing} />}
    </Tag>
  );
}

/** No name is cut, except for the first folders of a line's file where there is no room for them. */
export function Name({ kind, name }: Thing) {
  if (kind === "step" || kind === "rank") return <>{Number.isNaN(Number(name)) ? name : count(Number(name))}</>;
  const [, folder, file] = (kind === "line" && name.match(/^(.*[/\\])(.+)$/s)) || [];
  if (!folder) return <Wrapping text={name} />;
  return (
    <>
      <span class="folder" title={folder}>
        <bdi>{folder}</bdi>
      </span>
      <span>{file}</span>
    </>
  );
}

/** A long name breaks between its parts, where it can. */
export function Wrapping({ text }: { text: string }) {
  return <>{text.split(/(?<=::|[./]|[a-z]_)/).flatMap((part, at) => (at ? [<wbr key={at} />, part] : part))}</>;
}
