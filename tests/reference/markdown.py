"""The pieces that reference pages are made of."""


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page(title, *parts):
    return "\n\n".join([f"# {title}", *(part.strip() for part in parts if part)]) + "\n"
