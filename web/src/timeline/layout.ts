// Where a step's rows lie, and which slice is where.
import type { Gap, Look, TimelineStep, Track } from "./data";

export const ROW = 18;
export const HEADER = 24;

export interface Row {
  track: Track;
  top: number;
  first: number;
  stop: number;
}

export class Layout {
  readonly rows: Row[] = [];
  readonly tracks: { track: Track; top: number; densityTop: number }[] = [];
  readonly height: number = 0;
  /** The slices that each slice launched. */
  readonly launched = new Map<number, number[]>();
  readonly gaps: Map<number, Gap>;
  private readonly originals: Map<number, number>;
  private readonly starts: Float64Array;
  private readonly rowOfSlice: Uint32Array;

  constructor(readonly step: TimelineStep) {
    this.gaps = new Map(step.gaps.map((gap) => [gap[0], gap]));
    this.originals = new Map(step.copies);
    this.rowOfSlice = new Uint32Array(step.look.length);
    this.starts = Float64Array.from(step.start_after);
    for (let slice = 1; slice < this.starts.length; slice++)
      this.starts[slice] = this.start(slice) + this.start(slice - 1);
    for (const track of step.tracks) {
      const top = this.height;
      this.height += HEADER;
      track.bounds.slice(1).forEach((stop, depth) => {
        const first = track.bounds[depth] ?? 0;
        this.rowOfSlice.fill(this.rows.length, first, stop);
        this.rows.push({ track, top: top + HEADER + depth * ROW, first, stop });
      });
      this.height += (track.bounds.length - 1) * ROW;
      this.tracks.push({ track, top, densityTop: this.height });
      this.height += (track.density ? ROW : 0) + 4;
    }
    step.launch.forEach((launch, slice) => {
      if (launch >= 0) this.launched.get(launch)?.push(slice) ?? this.launched.set(launch, [slice]);
    });
  }

  start = (slice: number) => this.starts[slice] as number;
  end = (slice: number) => this.start(slice) + (this.step.length[slice] as number);
  lookOf = (slice: number) => this.step.looks[this.step.look[slice] as number] as Look;
  /** The critical path's row only repeats events, so each of its slices stands for one on a stream. */
  original = (slice: number) => this.originals.get(slice) ?? slice;
  trackOf = (slice: number): Track | undefined => this.rowOf(slice).track;
  rowOf = (slice: number) => this.rows[this.rowOfSlice[slice] as number] as Row;

  /** Finds the row's first slice from `from` on that ends after `time`, or else returns the row's stop. */
  endingAfter(row: Row, time: number, from = row.first): number {
    let [low, high] = [from, row.stop];
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.end(middle) > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  nearest(row: Row, time: number): number {
    const after = Math.min(this.endingAfter(row, time), row.stop - 1);
    return after > row.first && time - this.end(after - 1) < this.start(after) - time ? after - 1 : after;
  }

  /** `slack` lets a slice thinner than the pointer be hit. On a stream, a time without any work is its device's gap. */
  at(time: number, y: number, slack: number): number | null {
    const row = this.rows.find(({ top }) => y >= top && y < top + ROW);
    if (!row) return null;
    const isIdle = ({ track }: Row) =>
      row.track.kind === "stream" && track.kind === "idle" && track.number === row.track.number;
    const hit = (among: Row | undefined, margin: number) => {
      const slice = among ? this.nearest(among, time) : -1;
      return time > this.start(slice) - margin && time < this.end(slice) + margin ? this.original(slice) : null;
    };
    return hit(row, slack) ?? hit(this.rows.find(isIdle), 0);
  }

  /** The marked slices that are events of their own, which those on the critical path's rows are not. */
  inOrderOfTime(marks: number[]): number[] {
    const slices = [...marks.keys()].filter((slice) => marks[slice] && !this.rowOf(slice).track.kind.endsWith("_path"));
    return slices.sort((one, other) => this.start(one) - this.start(other));
  }

  /** The host's slices that each cover at least half of this one, the shortest first. */
  during(slice: number): number[] {
    const [from, to] = [this.start(slice), this.end(slice)];
    return this.rows
      .filter(({ track }) => ["thread", "modules", "python"].includes(track.kind))
      .map((row) => this.nearest(row, (from + to) / 2))
      .filter((each) => 2 * (Math.min(this.end(each), to) - Math.max(this.start(each), from)) >= to - from)
      .sort((one, other) => this.end(one) - this.start(one) - (this.end(other) - this.start(other)) || other - one);
  }

  /** The slice that this one was called from. */
  around(slice: number): number | null {
    const above = this.rows[(this.rowOfSlice[slice] as number) - 1];
    if (!above || above.track !== this.trackOf(slice) || above.track.kind === "stream") return null;
    const outer = this.nearest(above, this.start(slice));
    return this.start(outer) <= this.start(slice) && this.end(slice) <= this.end(outer) ? outer : null;
  }

  beside(slice: number, direction: number): number {
    const row = this.rowOf(slice);
    return Math.max(row.first, Math.min(row.stop - 1, slice + direction));
  }

  aboveOrBelow(slice: number, direction: number): number {
    const at = this.rowOfSlice[slice] as number;
    const onwards = direction > 0 ? this.rows.slice(at + 1) : this.rows.slice(0, at).reverse();
    const row = onwards.find(({ track }) => track.kind !== "device_path");
    return row ? this.nearest(row, this.start(slice)) : slice;
  }

  /** Finds the device work that was launched on this slice's track while the slice ran. */
  launchedWithin(slice: number): number[] {
    const { bounds = [] } = this.trackOf(slice) ?? {};
    return [...this.launched].flatMap(([launch, work]) => {
      const isInside = this.start(launch) >= this.start(slice) && this.end(launch) <= this.end(slice);
      return isInside && launch >= slice && launch < (bounds.at(-1) ?? 0) ? work : [];
    });
  }
}
