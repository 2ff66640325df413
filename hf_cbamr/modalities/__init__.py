"""What is particular to images and to texts as inputs. Nothing here needs torch."""
