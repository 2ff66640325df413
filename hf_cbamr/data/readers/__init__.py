"""The one reader: any source of images, texts or scores, as rows with ids, labels, subjects and groups."""
