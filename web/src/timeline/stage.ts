// The canvas, with its zoom and scroll. It reports each move, and is told where the address puts it.
import { pointer, select } from "d3-selection";
import { zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { Range } from "./finding";
import { ROW } from "./layout";
import { type Colours, paint, RULER, readColours, type Scene, type Viewport } from "./paint";

const NARROWEST_NS = 200;

export class Stage {
  private readonly zoom = zoom<HTMLCanvasElement, unknown>();
  private readonly observer = new ResizeObserver(() => this.resize());
  private colours: Colours;
  private width = 0;
  private frame = 0;
  private isFollowing = false;

  constructor(
    private readonly scroller: HTMLElement,
    private readonly canvas: HTMLCanvasElement,
    private scene: Scene,
    private readonly moved: (range: Range) => void,
  ) {
    this.colours = readColours(canvas);
    let lastY = 0;
    const clientY = (event: MouseEvent | TouchEvent | null) =>
      event && "touches" in event ? event.touches[0]?.clientY : event?.clientY;
    this.zoom
      .scaleExtent([1, Math.max(this.span / NARROWEST_NS, 1)])
      .clickDistance(4)
      .on("start", ({ sourceEvent }) => {
        lastY = clientY(sourceEvent) ?? 0;
      })
      .on("zoom", ({ sourceEvent }) => {
        const y = clientY(sourceEvent) ?? lastY;
        if (sourceEvent?.type.endsWith("move")) scroller.scrollTop -= y - lastY;
        lastY = y;
        this.redraw();
        const { from, to } = this.viewport();
        if (!this.isFollowing) moved([from, to]);
      });
    select(canvas).call(this.zoom).on("dblclick.zoom", null);
    scroller.onscroll = () => this.redraw();
    this.observer.observe(scroller);
    this.resize();
  }

  close(): void {
    this.observer.disconnect();
    cancelAnimationFrame(this.frame);
  }

  show(scene: Scene): void {
    const isNew = scene.selected !== this.scene.selected;
    this.scene = scene;
    if (isNew) this.scrollToSelection();
    this.colours = readColours(this.canvas);
    this.redraw();
  }

  sliceAt(event: MouseEvent): number | null {
    const [[x, y], view] = [pointer(event, this.canvas), this.viewport()];
    const perPixel = (view.to - view.from) / view.width;
    return y < RULER ? null : this.scene.layout.at(view.from + x * perPixel, y - RULER + view.scrolled, 3 * perPixel);
  }

  /** Zooms around the selection if that is in view, and otherwise around the middle. */
  zoomBy(factor: number): void {
    const [{ layout, selected }, { from, to, width }] = [this.scene, this.viewport()];
    const share = selected === null ? -1 : ((layout.start(selected) + layout.end(selected)) / 2 - from) / (to - from);
    this.zoom.scaleBy(select(this.canvas), factor, [width * (share >= 0 && share <= 1 ? share : 0.5), 0]);
  }

  panBy(share: number): void {
    const { from, to } = this.viewport();
    const shift = Math.max(-from, Math.min(share * (to - from), this.span - to));
    this.moved([from + shift, to + shift]);
  }

  /** The address has whole nanoseconds, and moving by less would disturb a gesture that is under way. */
  cover([from, to]: Range): void {
    const present = this.viewport();
    if (Math.abs(present.from - from) > 1 || Math.abs(present.to - to) > 1) this.transform(from, to);
  }

  private transform(from: number, to: number): void {
    const scale = Math.max(this.span / Math.max(to - from, NARROWEST_NS), 1);
    const left = Math.max(0, Math.min((from + to) / 2 / this.span - 0.5 / scale, 1 - 1 / scale));
    this.isFollowing = true;
    this.zoom.transform(select(this.canvas), zoomIdentity.scale(scale).translate(-left * this.width, 0));
    this.isFollowing = false;
  }

  /** Without a selection, the first event that is sought stands in for it. */
  private scrollToSelection(): void {
    const [{ layout, selected, emphasis }, { height, scrolled }] = [this.scene, this.viewport()];
    const shown = selected ?? emphasis?.indexOf(1) ?? -1;
    if (shown < 0) return;
    const { top } = layout.rowOf(shown);
    this.scroller.scrollTop = Math.max(top + RULER + 2 * ROW - height, Math.min(scrolled, top - 2 * ROW));
  }

  private get span(): number {
    return this.scene.layout.step.span_ns;
  }

  private viewport(): Viewport {
    const [{ k, x }, width] = [zoomTransform(this.canvas), this.width || 1];
    const from = (-x / k / width) * this.span;
    return {
      from,
      to: from + this.span / k,
      width,
      height: this.scroller.clientHeight,
      scrolled: this.scroller.scrollTop,
    };
  }

  private resize(): void {
    const [{ from, to }, { clientWidth, clientHeight }] = [this.viewport(), this.scroller];
    this.width = clientWidth;
    Object.assign(this.canvas.style, { width: `${clientWidth}px`, height: `${clientHeight}px` });
    this.canvas.width = clientWidth * devicePixelRatio;
    this.canvas.height = clientHeight * devicePixelRatio;
    const extent: [[number, number], [number, number]] = [
      [0, 0],
      [clientWidth, 0],
    ];
    this.zoom.extent(extent).translateExtent(extent);
    this.transform(from, to);
    this.scrollToSelection();
  }

  private redraw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const [pen, view] = [this.canvas.getContext("2d", { alpha: false }), this.viewport()];
      pen?.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
      if (pen) paint(pen, this.scene, view, this.colours);
      Object.assign(this.canvas.dataset, { from: Math.round(view.from), to: Math.round(view.to) });
    });
  }
}
