"""Writers of files that viewers open. A file appears only when it is complete."""

from gigatrain.images.writers.colours import class_colour
from gigatrain.images.writers.dicom_seg import write_dicom_seg
from gigatrain.images.writers.geojson import write_boxes, write_geojson
from gigatrain.images.writers.ome_tiff import valid_xml, write_ome_tiff
from gigatrain.images.writers.volumes import write_nifti, write_seg_nrrd

__all__ = [
    "class_colour",
    "valid_xml",
    "write_boxes",
    "write_dicom_seg",
    "write_geojson",
    "write_nifti",
    "write_ome_tiff",
    "write_seg_nrrd",
]
