"""A collector of dataset problems and notes, so that one error can report every problem."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from echo_lightning.errors import UserError

MAX_SIMILAR_PROBLEMS = 10
MAX_NOTE_EXAMPLES = 3
# The parts that vary between messages of one template: quoted values, ids, paths and numbers.
VARIABLE_PART_PATTERN = re.compile(r"'[^']*'|(?<=study )\S+|(?<=patient )\S+|\S*[\d/\\]\S*")


@dataclass
class Findings:
    """The messages collected while a dataset is read and validated.

    Attributes:
        problems: Errors that stop the run.
        notes: Irregularities that were tolerated. They appear in the report.
        row_ids: For each problem that comes from a table row, the ids in that row.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    row_ids: dict[str, set[str]] = field(default_factory=dict)

    def add_note(self, names: list[str], description: str) -> None:
        """Add a note such as "Studies in no split: 12 (a, b, c, …)", unless `names` is empty.

        Args:
            names: The affected studies, files or columns. All are counted, and the first
                `MAX_NOTE_EXAMPLES` are shown.
            description: The text before the count.
        """
        if not names:
            return
        examples = ", ".join(names[:MAX_NOTE_EXAMPLES])
        if len(names) > MAX_NOTE_EXAMPLES:
            examples += ", …"
        self.notes.append(f"{description}: {len(names):,} ({examples})")

    def raise_problems(self, dataset_name: str) -> None:
        """Raise one error that lists the distinct problems, if there are any.

        Args:
            dataset_name: The subject of the error message.

        Raises:
            UserError: With at most `MAX_SIMILAR_PROBLEMS` problems of each message template.
        """
        problems = list(dict.fromkeys(self.problems))
        if not problems:
            return
        problems_by_template = defaultdict(list)
        for problem in problems:
            problems_by_template[VARIABLE_PART_PATTERN.sub("", problem)].append(problem)
        lines = []
        for similar_problems in problems_by_template.values():
            lines += similar_problems[:MAX_SIMILAR_PROBLEMS]
            omitted_count = len(similar_problems) - MAX_SIMILAR_PROBLEMS
            if omitted_count > 0:
                lines.append(f"… and {omitted_count:,} more of this kind")
        count_text = "1 problem" if len(problems) == 1 else f"{len(problems):,} problems"
        bullet_list = "".join(f"\n  - {line}" for line in lines)
        raise UserError(f"{dataset_name} has {count_text} to fix first:{bullet_list}")
