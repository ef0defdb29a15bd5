"""Image formats that cbmlib has no decoder for, each with a line of Python that converts it."""

import re

from cbmlib.errors import CbmlibError

_TO_TIFF = "PIL.Image.fromarray({}.astype('float32')).save(path + '.tif')"

# Each format's name, a pattern for its files' suffixes, and its conversion.
IMAGES = {
    "a DICOM file": ("dcm|dicom|ima", _TO_TIFF.format("pydicom.dcmread(path).pixel_array")),
    "a NIfTI or Analyze volume": (
        r"nii|nii\.gz|hdr|mgz",
        _TO_TIFF.format("nibabel.load(path).get_fdata()[:, :, SLICE]"),
    ),
    "an NRRD or MetaImage volume": (
        "nrrd|nhdr|mha|mhd",
        _TO_TIFF.format("SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[SLICE]"),
    ),
    "a NumPy array": ("npy", _TO_TIFF.format("numpy.load(path)")),
    "a HEIF photograph": ("hei[cf]", "pillow_heif.open_heif(path).to_pillow().save(path + '.png')"),
    "a PDF or SVG document": ("pdf|svg", "pymupdf.open(path)[0].get_pixmap().save(path + '.png')"),
    "a video": (
        "mp4|mov|avi|mkv|webm",
        "next(av.open(path).decode(video=0)).to_image().save(path + '.png')",
    ),
}


def refuse_foreign_image(name: str, start: bytes = b"") -> None:
    """Raise if the file `name`, which begins with `start`, is in one of the formats of `IMAGES`."""
    suffixed = f"{name}.dcm" if start[128:132] == b"DICM" else name  # many have no suffix
    for kind, (suffixes, conversion) in IMAGES.items():
        if re.search(rf"\.({suffixes})$", suffixed, re.IGNORECASE):
            raise CbmlibError(
                f"{name} is {kind}. cbmlib does not read that. Convert each in Python, and name "
                f"the new files in the table: {conversion}"
            )
