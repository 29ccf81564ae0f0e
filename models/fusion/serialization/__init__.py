"""Save and load fusion models. Checkpoints and exports hold the same `StoredModel`.

    FusionModel --serializer.py--> StoredModel --checkpoint.py--> last.ckpt
                <----loader.py----             ----export.py----> a directory with fusevqa.json

format.py defines the schema, model_card.py renders an export's README.md, and migration.py holds
what is needed only to read the files of earlier releases.
"""
