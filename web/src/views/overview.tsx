import { href, titleOf } from "../address";
import { content, type Noted, viewData } from "../content";
import { Notes, Prose } from "../parts/controls";
import { type Finding, FindingCard } from "../parts/finding";
import { PhaseBar, PhaseFigures } from "../parts/phase-bar";
import { followFirstLink } from "../parts/table";
import { Link, Wrapping } from "../selection/link";
import { filter, type Kind } from "../selection/thing";
import { duration, percent } from "../units";
import type { Trials } from "./trials";

interface Listing {
  title: string;
  rows: { text: string; place: string | null; step?: number }[];
  remark: string;
}

export interface Overview extends Noted {
  step: (Noted & { title: string; ns: number; details: string[]; caption: string; phases: number[] }) | null;
  trouble: string[];
  findings: Finding[];
  verdict: string | null;
  finding_notes: string[];
  headroom: Listing | null;
  stalls: Listing | null;
  figures: (Noted & { title: string; value: string; text: string; view: string | null })[];
  largest: (Noted & {
    title: string;
    unit: string;
    view: string;
    kind: Kind;
    rows: { text: string; name: string | null; ns: number; share: number }[];
  })[];
  facts: string[];
  absent: { views: string[]; why: string }[];
}

export function OverviewView({ view }: { view: Overview }) {
  const [{ step }, within, trials] = [view, filter(), viewData<Trials>("trials")];
  const cards = view.findings
    .filter(({ place }) => !within || place === within.name)
    .map((finding) => <FindingCard key={finding} finding={finding} isPerStep={!!step?.details.length} />);
  if (within)
    return (
      <section aria-label="Findings">
        <h2>What to fix here</h2>
        {cards}
      </section>
    );
  return (
    <>
      <Notes notes={view.trouble} isTrouble />
      {"hang" in content.views && (
        <p class="links">
          <a href={href("hang")}>Every rank's line and every thread's stack</a>
        </p>
      )}
      {step && (
        <section class="card step" aria-label="Step time">
          <div class="saving">
            <span class="quiet">{step.title}</span>
            <b id="step-time">{duration(step.ns)}</b>
            {step.details.map((detail) => (
              <span key={detail} class="quiet">
                {detail}
              </span>
            ))}
          </div>
          <div>
            <h2>{step.caption}</h2>
            <PhaseBar phases={step.phases} />
            <PhaseFigures phases={step.phases} />
          </div>
          <Notes notes={step.notes} />
        </section>
      )}
      {trials && (
        <section class="card listing" aria-label="Trials">
          <h2>What was tried</h2>
          {trials.patches.map(({ sentence }) => (
            <p key={sentence}>
              <b>{sentence}</b>
            </p>
          ))}
          <p>{trials.verdict}</p>
          <p class="links">
            <a href={href("trials")}>Every trial{trials.patches.length > 0 && ", and the patch"}</a>
          </p>
        </section>
      )}
      {view.verdict && (
        <section aria-label="Findings">
          <div class="heading">
            <h2>What to fix</h2>
            <p class={view.findings.length ? "quiet" : ""}>{view.verdict}</p>
          </div>
          <Notes notes={view.finding_notes} />
          {cards}
        </section>
      )}
      {view.headroom && <Listed name="Headroom" listing={view.headroom} />}
      {view.stalls && <Listed name="Stalls" listing={view.stalls} />}
      <div class="tiles">
        {view.figures.map((figure) => (
          <section key={figure.title} class="card figure" aria-label={figure.title}>
            <h2>{figure.view ? <a href={href(figure.view)}>{figure.title}</a> : figure.title}</h2>
            <b>{figure.value}</b>
            <p class="quiet">{figure.text}</p>
            <Notes notes={figure.notes} />
          </section>
        ))}
      </div>
      <div class="tiles wide">
        {view.largest.map((list) => (
          <Largest key={list.title} list={list} />
        ))}
      </div>
      <Notes notes={view.notes} />
      <p class="quiet">{view.facts.join(" ")}</p>
      {view.absent.length > 0 && (
        <section aria-label="Not recorded">
          <h2>Not in this report</h2>
          {view.absent.map((absent) => (
            <p key={absent.why} class="quiet">
              <b>{absent.views.map(titleOf).join(", ")}.</b> <Prose text={absent.why} />
            </p>
          ))}
        </section>
      )}
    </>
  );
}

function Listed({ name, listing }: { name: string; listing: Listing }) {
  return (
    <section class={`card listing ${name.toLowerCase()}`} aria-label={name}>
      <h2>{listing.title}</h2>
      {listing.rows.map((row) => (
        <p key={row}>
          <Prose text={row.text} /> {row.place && <Link kind="line" name={row.place} />}{" "}
          {row.step !== undefined && (
            <Link kind="step" name={String(row.step)}>
              See the step
            </Link>
          )}
        </p>
      ))}
      <p class="quiet">
        <Prose text={listing.remark} />
      </p>
    </section>
  );
}

function Largest({ list }: { list: Overview["largest"][number] }) {
  return (
    <section class="card largest" aria-label={list.title}>
      <h2>
        <a href={href(list.view)}>{list.title}</a> <span class="quiet">{list.unit}</span>
      </h2>
      {list.rows.map((row) => (
        // biome-ignore lint/a11y: the keyboard has the link inside
        <div key={row} class="entry" onClick={followFirstLink}>
          <div>
            {row.name ? (
              <Link kind={list.kind} name={row.name}>
                <span>
                  <Wrapping text={row.text} />
                </span>
              </Link>
            ) : (
              row.text
            )}
          </div>
          <span>{duration(row.ns)}</span>
          <span class="meter">
            <i style={{ width: `${100 * row.share}%` }} />
          </span>
          <span class="quiet">{percent(row.share)}</span>
        </div>
      ))}
      <Notes notes={list.notes} />
    </section>
  );
}
