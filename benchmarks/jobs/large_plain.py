"""The large job as an ordinary torchrun script, which saves with `torch.save` and resumes by hand."""

import process_group
from large import Training, options, set_up
from marks import stage_done

stage_done("script")
Training(process_group.join, set_up() if options.setup_first else None).resume_and_train()
